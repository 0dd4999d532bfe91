"""`torch.compile`, `opcheck` and captured graphs. None of them may copy a cache."""

import contextlib
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves

from cann_ops_tilelang import sparse_mla, store_mla_kv
from tests.attention.mla import oracle
from tests.attention.mla.caches import distinct_slots, expected_rows, new_cache, tokens_of
from tests.attention.mla.inputs import (
    EACH_READER,
    ROWS,
    Case,
    Random,
    draw,
    not_on_ascend,
    other_layout,
    same_bits,
    settings_of,
    stored,
)
from tests.backends import quick_compiler
from tests.levels import slow_on_cpu, up_to_level

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("no_stored_graphs")]

OPS = torch.ops.cann_ops_tilelang


def step(keys, slots, q, indices, cache, out, cut):
    """With `cut`, `cache` is the buffer under a strided one."""
    if cut:
        vector = 16 // cache.itemsize
        cache = cache[:, 1:, :, vector:]
    store_mla_kv(keys[:, :512], keys[:, 512:], cache, slots)
    return sparse_mla(q, cache, indices, 0.04, return_lse=True, out=out)


@pytest.mark.slow_on_model
@pytest.mark.inductor
@pytest.mark.parametrize(
    ("form", "cut", "into", "dynamic"),
    up_to_level(
        [("fp8-strided", True, True, True)],
        [slow_on_cpu("strided", False, False, False)],
        [
            (form, cut, into, dynamic)
            for form, cut in [("fp8", False), ("fp8-strided", False), ("strided", True)]
            for into in (False, True)
            for dynamic in (False, True)
        ],
    ),
)
def test_mla_compile_a_step_does_not_copy_the_cache(device, form, cut, into, dynamic, addresses):
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    for tokens, count, rows in [(5, 70, 3 * ROWS), (11, 130, 5 * ROWS)][: 1 + dynamic]:
        random, cache = Random(device, tokens), new_cache(device, form, rows)
        q, keys = random.normal(tokens, 16, 576), random.normal(tokens + 2, 576)
        slots = distinct_slots(device, len(keys), rows)
        picks = random.integers(0, len(keys), tokens, count)
        out = torch.empty_like(q[..., :512]) if into else None
        given = keys, slots, q, slots[picks].int(), cache._base if cut else cache, out, cut
        addresses.clear()
        if tokens == 5:
            results, (code,) = run_and_get_code(compiled, *given)
        else:
            with torch.compiler.set_stance("fail_on_recompile"):
                results = compiled(*given)

        written = expected_rows(*keys.split([512, 64], 1), cache)
        oracle.check(Case(q, written, picks, 0.04), *results)
        assert [cache.data_ptr() in seen for seen in addresses] == [True, True]
        assert not into or results[0].data_ptr() == out.data_ptr() in addresses[1]
    # No kernel of Inductor's own, which might copy the cache onto itself.
    assert not re.findall(r"= async_compile.*", code)


def step_on_two_caches(tokens, slots, q, indices, caches, settings):
    for cache, own in zip(caches, slots, strict=True):
        store_mla_kv(*tokens, cache, own, **settings)
    extra = {"extra_kv": caches[1], "extra_indices": indices[1]}
    return sparse_mla(q, caches[0], indices[0], 0.04, return_lse=True, **extra, **settings)


def two_caches(device, form, tokens, rows, seed=0):
    """The arguments of that step, and a case that has the same keys in the first cache alone."""
    random, dim, settings = Random(device, seed), 512 if "v4" in form else 576, settings_of(form)
    caches = new_cache(device, form, rows), new_cache(device, other_layout(form), rows + ROWS)
    keys, q = random.normal(tokens + 2, dim), random.normal(tokens, 16, dim)
    slots = [random.uniform(rows + more).argsort()[: len(keys)] for more in (0, ROWS)]
    picks = [random.integers(0, len(keys), tokens, 7 * tokens + more) for more in (0, 1)]
    indices = [own[each].int() for own, each in zip(slots, picks, strict=True)]
    written = stored(keys, form, **settings)[:, None]
    case = Case(q, written, torch.cat(picks, 1), 0.04, **settings)
    return (keys.split([dim - 64, 64], 1), slots, q, indices, caches, settings), case


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("form", "dynamic"),
    up_to_level(
        [not_on_ascend("v4", True)],
        [],
        [
            not_on_ascend("v4-strided", False),
            not_on_ascend("e4m3", True),
            ("vllm-ascend", False),
            ("paged", True),
        ],
    ),
)
def test_mla_compile_copies_neither_of_two_caches(device, form, dynamic, addresses):
    compiled = torch.compile(step_on_two_caches, fullgraph=True, dynamic=dynamic)
    for tokens, rows in [(5, 4 * ROWS), (11, 6 * ROWS)][: 1 + dynamic]:
        given, case = two_caches(device, form, tokens, rows)
        addresses.clear()
        if tokens == 5:
            results, (code,) = run_and_get_code(compiled, *given)
        else:
            with torch.compiler.set_stance("fail_on_recompile"):
                results = compiled(*given)
        oracle.check(case, *results)
        caches = {cache.data_ptr() for cache in given[4]}
        assert [len(caches & seen) for seen in addresses] == [1, 1, 2]
    assert not re.findall(r"= async_compile.*", code)


@pytest.mark.cuda
def test_mla_compile_graph_replays_a_step_on_two_caches(device):
    (static, _), graph = two_caches(device, "v4", 5, ROWS), torch.cuda.CUDAGraph()
    for context in (contextlib.nullcontext(), torch.cuda.graph(graph)):
        with context:
            results = step_on_two_caches(*static)
    for seed in (1, 2):
        given, case = two_caches(device, "v4", 5, ROWS, seed)
        for target, source in zip(*map(tree_leaves, (static[:4], given[:4])), strict=True):
            target.copy_(source)
        graph.replay()
        oracle.check(case, *results)


def test_mla_compile_refuses_to_write_through_a_view_of_another_dtype(device):
    def write(buffer, latent, rope, slots):
        store_mla_kv(latent, rope, buffer.view(torch.bfloat16), slots)

    buffer = torch.zeros(3, 4, 1152, dtype=torch.uint8, device=device)
    compiled = torch.compile(write, fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match=r"cache is written, so it must not come from view\(dtype"):
        compiled(buffer, *tokens_of(device, 2), torch.arange(2, device=device))


@pytest.mark.slow_on_model
@pytest.mark.parametrize("form", up_to_level(["split-strided"], [], ["flat", "paged+extra"]))
def test_mla_compile_trains_on_new_lengths(device, form, addresses):
    compiled = torch.compile(
        sparse_mla, fullgraph=True, dynamic=True, backend=quick_compiler(device)
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        # Sizes that are equal at first would share a symbol.
        for tokens, count, rows in [(5, 70, 2 * ROWS), (11, 130, ROWS)]:
            offsets = torch.arange(tokens, device=device)
            case = draw(device, tokens, 8, count, form, rows=rows, offsets=offsets)
            case = case if form == "flat" else case.with_q_rope()
            case.check(function=compiled)
            assert case.kv.data_ptr() in addresses[-1]


@pytest.mark.slow_on_model
def test_mla_compile_serves_a_model_whose_weights_want_gradients(device):
    """The backward pass is traced, and may raise only when it runs."""

    def attend(arguments, out):
        made = sparse_mla(**arguments, return_lse=True)
        with torch.no_grad():
            return made, sparse_mla(**arguments, return_lse=True, out=out)

    case = draw(device, 3, 16, 9, "fp8")
    case.q.requires_grad_()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    made, given = compiled(case.arguments(), case.q.new_empty(3, 16, 512))
    oracle.check(case, *given)
    assert all(map(same_bits, made, given))
    assert not given[0].requires_grad
    with pytest.raises(NotImplementedError, match="sparse_mla on a uint8 cache is forward only"):
        made[0].sum().backward()


@pytest.mark.slow_on_model
@pytest.mark.parametrize(
    "name",
    up_to_level(
        ["public"],
        ["store", *map(slow_on_cpu, ["fp8", "into", "forward", "backward"])],
    ),
)
def test_mla_compile_opcheck(device, name, opcheck):
    case = draw(device, 3, 16, 9, "fp8" if name in ("fp8", "store") else "split", rows=ROWS)
    case.offsets = torch.zeros(3, dtype=torch.int32, device=device)
    for keys in filter(torch.is_tensor, (case.kv, case.rope)):  # NaN would count as a difference
        keys.masked_fill_(keys == 0xFF if keys.dtype == torch.uint8 else keys.isnan(), 0)
    # With one query for each key, the order of the atomics changes nothing.
    case.indices = torch.arange(27, dtype=torch.int32, device=device).view(3, 9)
    case.q, case.q_rope = (part.contiguous() for part in case.q.split([512, 64], 2))
    *arguments, value_dim, cache_format, kv_scale = case.arguments().values()
    settings = value_dim, cache_format, kv_scale
    results = OPS._sparse_mla_forward(*arguments, *settings)
    if name in ("public", "forward"):
        for leaf in (case.q, case.q_rope, case.kv, case.rope, case.sinks):
            leaf.requires_grad_()

    if name == "store":
        opcheck(OPS.store_mla_kv, *tokens_of(device, 5), case.kv, distinct_slots(device, 5))
    elif name == "forward":
        opcheck(OPS._sparse_mla_forward, *arguments, *settings)
    elif name == "into":
        opcheck(OPS._sparse_mla_into, *map(torch.zeros_like, results), *arguments, *settings)
    elif name == "backward":
        grads = case.grad_out(), torch.ones_like(results[1][0])
        opcheck(OPS._sparse_mla_backward, *grads, *arguments, *results, True)
    else:
        opcheck(OPS.sparse_mla, *arguments)


def test_the_public_schemas():
    assert str(OPS.sparse_mla.default._schema) == (
        "cann_ops_tilelang::sparse_mla(Tensor q, Tensor kv, Tensor indices, float softmax_scale, "
        "Tensor? rope=None, Tensor? offsets=None, Tensor? sinks=None, Tensor? q_rope=None, "
        "Tensor? extra_kv=None, Tensor? extra_indices=None, *, SymInt value_dim=512, "
        "str? cache_format=None, float kv_scale=1.) -> (Tensor, Tensor)"
    )
    assert str(OPS.store_mla_kv.default._schema) == (
        "cann_ops_tilelang::store_mla_kv(Tensor latent, Tensor? rope, Tensor(a2!) cache, "
        "Tensor slot_mapping, *, str? cache_format=None, float kv_scale=1.) -> ()"
    )


@pytest.mark.cuda
@EACH_READER
@pytest.mark.parametrize("tokens", [3, 140])
def test_mla_compile_graph_replays_other_contents(device, heads, form, tokens):
    def drawn(seed):
        offsets = Random(device, seed).integers(-9, 9, tokens)
        return draw(device, tokens, heads, 1100, form, seed=seed, offsets=offsets)

    # The warm-up is too short for most kernels, whose first launch is then in the capture.
    draw(device, 1, heads, 1, form).check()
    static, graph = drawn(0), torch.cuda.CUDAGraph()
    grad_out = static.grad_out()
    with torch.cuda.graph(graph):
        out, lse, grads = static.with_gradients(grad_out)

    for seed, length in enumerate([1100, 0, 70, 1100], 1):
        case = drawn(seed)
        case.indices[:, length:] = -1
        for name, source in case.tensors().items():
            getattr(static, name).copy_(source)
        graph.replay()
        oracle.check(case, out, lse, grad_out, grads)


@pytest.mark.cuda
@pytest.mark.parametrize("form", ["paged", "fp8"])
def test_mla_compile_graph_replays_a_write_and_the_read_that_follows(device, form):
    random, cache, graph = Random(device), new_cache(device, form), torch.cuda.CUDAGraph()
    keys, slots = random.normal(70, 576), distinct_slots(device, 70)
    indices = slots.int().repeat(2, 1)
    case = Case(random.normal(2, 16, 576), cache, indices)
    for context in (contextlib.nullcontext(), torch.cuda.graph(graph)):
        with context:
            store_mla_kv(*keys.split([512, 64], 1), cache, slots)
            results = case.run()

    for _ in range(3):
        keys.copy_(random.normal(70, 576))
        indices.copy_(slots.copy_(random.uniform(ROWS).argsort()[:70]))
        graph.replay()
        written = expected_rows(*keys.split([512, 64], 1), cache)
        assert same_bits(oracle.rows_of(cache, slots), written)
        oracle.check(case, *results)
