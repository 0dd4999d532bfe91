"""The NSA ops under `torch.compile`, autocast, CUDA graphs and streams."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cann_ops_tilelang.attention.nsa import compress, native_sparse_attention, selected_attention
from cann_ops_tilelang.testing import ascend_model
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import SMALL, offsets, qkv, random_blocks
from tests.attention.nsa.test_module import (
    KERNEL,
    OPTIONS,
    assert_same_rows,
    feed,
    make_layer,
    tokens,
)
from tests.attention.nsa.test_native import make_inputs
from tests.backends import compiler_for
from tests.levels import up_to_level

OPS = torch.ops.cann_ops_tilelang


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiler(device):
    """Inductor takes minutes on two cores, and the ops are opaque to it."""
    on_cpu = up_to_level(["aot_eager"], [], ["inductor"])[-1]
    return on_cpu if device == "cpu" else compiler_for(device)


def whole(q, k, v, gates, listed, cu_seqlens, schedule="auto"):
    """Every public function."""
    entries = compress(k, cu_seqlens, **KERNEL), compress(v, cu_seqlens, **KERNEL)
    out = native_sparse_attention(
        q, k, v, *entries, gates, cu_seqlens, **OPTIONS, schedule=schedule
    )
    return torch.stack(
        (out, selected_attention(q, k, v, listed, 32, cu_seqlens, schedule=schedule))
    )


def draw(lengths, device):
    cu_seqlens, inputs = offsets(lengths, device), make_inputs(SMALL, sum(lengths), device)
    return [*inputs[:3], inputs[5]], random_blocks(SMALL, sum(lengths), cu_seqlens), cu_seqlens


def assert_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert a.dtype == b.dtype
        assert (a.float() - b.float()).norm() <= 4 * torch.finfo(SMALL.dtype).eps * b.float().norm()


def test_opcheck(device):
    cu_seqlens = offsets([50, 40], device)
    inputs = [x.requires_grad_() for x in make_inputs(SMALL, 90, device)]
    listed = random_blocks(SMALL, 90, cu_seqlens)
    starts = torch.arange(22, dtype=torch.int32, device=device) * 4
    settings = [12, 4, 32, 5, 1, 1, 37]
    for op, arguments in (
        (OPS.selected_attention, (*inputs[:3], listed, 32, cu_seqlens, None, "auto", None)),
        (OPS._selected_attention, (*inputs[:3], listed, 32, cu_seqlens, 0.1, "fsa", None)),
        (OPS._nsa_attention, (*inputs, cu_seqlens, None, None, settings, None, "nsa")),
        (OPS._nsa_locate, (cu_seqlens, 90, 12, 4)),
        (OPS._nsa_rotate, (inputs[3], starts, 1e4, False)),
        (OPS._nsa_unfold, (inputs[1], starts, 12, 4)),
    ):
        assert set(torch.library.opcheck(op, arguments, rtol=2e-3, atol=1e-3).values()) == {
            "SUCCESS"
        }


def test_nsa_compile_serves_every_length_with_one_graph(device):
    compiled = torch.compile(whole, fullgraph=True, dynamic=True, backend=compiler(device))
    for number, lengths in enumerate([(100, 0, 71), (33, 250, 2, 9), (40, 41)]):
        inputs, *rest = draw(lengths, device)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            got = oracle.with_gradients(lambda *x, rest=rest: compiled(*x, *rest), inputs)
        assert_close(got, oracle.with_gradients(lambda *x, rest=rest: whole(*x, *rest), inputs))


def test_nsa_compile_trains_the_module_under_autocast(device):
    layer, cu_seqlens = make_layer(device, torch.float32), offsets([70, 60], device)
    results = []
    for each in (layer, torch.compile(layer, fullgraph=True, backend=compiler(device))):
        with torch.autocast(device, SMALL.dtype):
            out = each(tokens(130, layer), cu_seqlens)
        assert out.dtype == SMALL.dtype
        results.append([out, *torch.autograd.grad(out.float().square().sum(), layer.parameters())])
    assert_close(*results)


def _retained(run, x):
    loss = run(x)
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()


def _with_compiled_autograd(run, x):
    loss = run(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()


_BACKWARDS = {
    "retained": _retained,
    "checkpointed": lambda run, x: checkpoint(run, x, use_reentrant=False).backward(),
    "reentrant": lambda run, x: checkpoint(run, x, use_reentrant=True).backward(),
    "compiled autograd": _with_compiled_autograd,
}


@pytest.mark.parametrize("way", _BACKWARDS)
def test_every_way_to_run_the_backward_pass(device, way):
    """It lets go of its saved tensors half way through, unless they are needed again."""
    layer, cu_seqlens = make_layer(device), offsets([70, 60], device)

    def run(x):
        return layer(x, cu_seqlens).float().square().mean() * 256

    leaves = [tokens(130, layer).requires_grad_(), *layer.parameters()]
    expected = torch.autograd.grad(run(leaves[0]), leaves)
    _BACKWARDS[way](run, leaves[0])
    assert_close([leaf.grad for leaf in leaves], expected)


def test_nsa_compile_decodes_with_one_graph(device):
    layer = make_layer(device)
    sequences, cache = [tokens(50, layer), tokens(23, layer, 1)], layer.new_cache(2, 64)
    feed(layer, cache, sequences, [(30, 3)])
    compiled = torch.compile(layer, fullgraph=True, backend=compiler(device))
    first = feed(compiled, cache, [sequences[0][30:], sequences[1][3:]], [(1, 1)])
    with torch.compiler.set_stance("fail_on_recompile"):
        rest = feed(compiled, cache, [sequences[0][31:], sequences[1][4:]], [(1, 1)] * 19)
    expected = layer(torch.cat(sequences), offsets([50, 23], device))
    assert_same_rows(torch.cat((first, rest)), expected[[30, 53, *range(31, 50), *range(54, 73)]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schedule": "fast"}, "schedule must be 'auto', 'nsa' or 'fsa', got 'fast'"),
        (
            {"cu_seqlens": torch.tensor([0, 50])},
            "cu_seqlens must have dtype torch.int32, got torch.int64",
        ),
        (
            {"gates": torch.ones(50, 14, 2)},
            r"gates must have shape \[T, Hq, 3\] = \[50, 14, 3\], got",
        ),
    ],
)
def test_nsa_compile_keeps_an_errors_message(change, message):
    (q, k, v, gates), listed, cu_seqlens = draw([50], "cpu")
    arguments = {"gates": gates, "listed": listed, "cu_seqlens": cu_seqlens} | change
    with pytest.raises(Exception, match=message):
        torch.compile(whole, fullgraph=True, backend="aot_eager")(q, k, v, **arguments)


def test_autocast_lowers_the_inputs_and_nothing_else(device):
    inputs, *rest = draw([60, 45], device)
    with torch.autocast(device, SMALL.dtype):
        got = oracle.with_gradients(lambda *x: whole(*x, *rest), inputs, torch.float32)
    assert torch.equal(got[0], whole(*inputs, *rest))
    expected = oracle.with_gradients(lambda *x: whole(*x, *rest), inputs)
    assert_close(got[1:], [grad.float() for grad in expected[1:]])


def test_the_cached_form_and_second_derivatives_refuse_a_backward(device):
    q, k, v = qkv(SMALL, 40, device)
    cu_seqlens = offsets([40], device)
    arguments = q.requires_grad_(), k, v, random_blocks(SMALL, 40, cu_seqlens), 32, cu_seqlens
    with pytest.raises(NotImplementedError, match=r"cached form .* is forward only"):
        selected_attention(*arguments, cu_seqlens_k=cu_seqlens).sum().backward()
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        torch.autograd.grad(selected_attention(*arguments).sum(), q, create_graph=True)


def test_forward_mode_is_refused():
    (q, k, v, _), listed, cu_seqlens = draw([50], "cpu")
    with pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
        torch.func.jvp(lambda q: selected_attention(q, k, v, listed, 32, cu_seqlens), (q,), (q,))


def test_an_npu_is_refused():
    (q, k, v, _), listed, cu_seqlens = draw([50], "cpu")
    layer = make_layer("cpu")
    for name in ("_selected_attention", "_nsa_attention", "_nsa_unfold"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(
            f"cann_ops_tilelang::{name}", "PrivateUse1"
        )
    for call in (
        lambda: selected_attention(q, k, v, listed, 32, cu_seqlens),
        lambda: compress(k, cu_seqlens),
        lambda: layer(tokens(50, layer), cu_seqlens),
    ):
        with ascend_model(0), pytest.raises(NotImplementedError, match="has no Ascend kernels"):
            call()


def capture(function):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


@pytest.mark.cuda
@pytest.mark.parametrize("schedule", ["nsa", "fsa"])
def test_a_cuda_graph_replays_both_passes_with_other_sequences(device, schedule):
    """Capture also fails on any host synchronisation, or any launch on another stream."""
    inputs, listed, cu_seqlens = draw([200, 0, 100], device)
    leaves = [x.requires_grad_() for x in inputs]

    def step():
        out = whole(*leaves, listed, cu_seqlens, schedule)
        return [out.detach(), *torch.autograd.grad(out, leaves, out.detach())]

    graph, results = capture(step)
    for lengths in ([7, 290, 3], [300, 0, 0]):
        cu_seqlens.copy_(offsets(lengths, device))
        listed.copy_(random_blocks(SMALL, 300, cu_seqlens))
        graph.replay()
        assert_close(results, step())


@pytest.mark.cuda
def test_a_cuda_graph_decodes(device):
    layer = make_layer(device)
    cache, sequence, cu_seqlens = layer.new_cache(1, 256), tokens(250, layer), offsets([1], device)
    x = sequence[:1].clone()
    graph, out = capture(lambda: layer(x, cu_seqlens, cache))
    cache.reset()
    rows = []
    for token in sequence:
        x.copy_(token)
        graph.replay()
        rows.append(out.clone())
    assert_same_rows(torch.cat(rows), layer(sequence, offsets([250], device)))
