"""NSA's functions and its layer under `torch.compile`, `opcheck` and CUDA graphs."""

import pytest
import torch

from tests.attention.nsa import oracle
from tests.attention.nsa.every_function import assert_close, draw, whole
from tests.attention.nsa.inputs import (
    SMALL,
    make_inputs,
    offsets,
    random_blocks,
)
from tests.attention.nsa.layer import assert_same_rows, feed, make_layer, tokens
from tests.backends import quick_compiler

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("fresh_compiler")]

OPS = torch.ops.cann_ops_tilelang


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
    compiled = torch.compile(whole, fullgraph=True, dynamic=True, backend=quick_compiler(device))
    for number, lengths in enumerate([(100, 0, 71), (33, 250, 2, 9), (40, 41)]):
        inputs, *rest = draw(lengths, device)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            got = oracle.with_gradients(lambda *x, rest=rest: compiled(*x, *rest), inputs)
        assert_close(got, oracle.with_gradients(lambda *x, rest=rest: whole(*x, *rest), inputs))


def test_nsa_compile_trains_the_module_under_autocast(device):
    layer, cu_seqlens = make_layer(device, torch.float32), offsets([70, 60], device)
    results = []
    for each in (layer, torch.compile(layer, fullgraph=True, backend=quick_compiler(device))):
        with torch.autocast(device, SMALL.dtype):
            out = each(tokens(130, layer), cu_seqlens)
        assert out.dtype == SMALL.dtype
        results.append([out, *torch.autograd.grad(out.float().square().sum(), layer.parameters())])
    assert_close(*results)


def test_nsa_compile_decodes_with_one_graph(device):
    layer = make_layer(device)
    sequences, cache = [tokens(50, layer), tokens(23, layer, 1)], layer.new_cache(2, 64)
    feed(layer, cache, sequences, [(30, 3)])
    compiled = torch.compile(layer, fullgraph=True, backend=quick_compiler(device))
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
