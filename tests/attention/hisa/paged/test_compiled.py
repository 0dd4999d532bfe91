"""An engine's step under `torch.compile`: the same results, and never a copy of the cache."""

import importlib
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from cann_ops_tilelang import hisa_indexer_paged, pool_index_pages, store_index_keys
from tests.attention.hisa.inputs import FP8
from tests.attention.hisa.paged.calls import call, good_arguments
from tests.attention.hisa.paged.engine import (
    CANDIDATES,
    EVERY_LAYOUT,
    EXACT,
    ODD,
    ODD_CANDIDATES,
    ODD_EXACT,
    PAGES_128,
    SMALL,
    SMALL_PAGES,
    Batch,
)
from tests.attention.hisa.paged.step import Step
from tests.backends import compiler_for
from tests.levels import slow_on_cpu, up_to_level
from tests.tensors import strided, unaligned

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("no_stored_graphs")]

OPS = torch.ops.cann_ops_tilelang


@pytest.fixture
def addresses(device, monkeypatch):
    """Those of all the tensors that each call of a back end gets."""
    name = "cuda.launcher" if device == "cuda" else "reference"
    module, calls = importlib.import_module(f"cann_ops_tilelang.attention.hisa.paged.{name}"), []

    def spy_on(function):
        def spy(*args, **keywords):
            calls.append({arg.data_ptr() for arg in args if isinstance(arg, torch.Tensor)})
            function(*args, **keywords)

        return spy

    for name in ("store_index_keys", "pool_index_pages", "hisa_indexer_paged_into"):
        monkeypatch.setattr(module, name, spy_on(getattr(module, name)))
    return calls


@pytest.mark.inductor
@pytest.mark.parametrize("dynamic", [False, slow_on_cpu(True)], ids=["static", "dynamic"])
@pytest.mark.parametrize("views", ["outside", "inside"])
@EVERY_LAYOUT
def test_hisa_compile_a_step_does_not_copy_the_cache(device, layout, views, dynamic, addresses):
    step = Step(SMALL, layout, device, [(2, 900), (1, 1300)])
    cache = step.batch.cache
    held = [cache.cache, cache.page_means, cache.k_scale]

    def run(inputs, *tensors):
        return step.run(inputs, *(cache.cut(*tensors) if views == "inside" else tensors))

    compiled = torch.compile(run, fullgraph=True, dynamic=dynamic)
    given = cache.buffers if views == "inside" else held
    if layout == "split-tails":
        # The means are bytes, in a buffer that is also written as E4M3. Outside, PyTorch refuses.
        why = r"view\(dtype\)" if views == "inside" else "mutations on views with different dtypes"
        with pytest.raises(Exception, match=why):
            compiled(step.inputs, *given)
        return
    out, (code,) = run_and_get_code(compiled, step.inputs, *given)
    step.check(out)

    own = {tensor.data_ptr() for tensor in held if tensor is not None}
    assert len(addresses) >= 3
    assert all(own <= seen for seen in addresses)
    assert out.data_ptr() == step.inputs["out"].data_ptr() in addresses[-1]
    # Neither a buffer nor a kernel of Inductor's own, which might copy the cache onto itself.
    assert not re.findall(r"= (?:empty_strided|async_compile).*", code)


@pytest.mark.parametrize("writer", ["store_index_keys", "pool_index_pages"])
def test_hisa_compile_refuses_scales_in_a_buffer_that_is_written(writer):
    """Eagerly this works in place. Inductor would copy the whole buffer."""

    def write(buffer, k, slots):
        cache = buffer[:, :4096].view(FP8).view(-1, 64, 64)
        k_scale, page_means = buffer[:, 4096:4352].view(torch.float32), buffer[:, 4352:]
        if writer == "store_index_keys":
            store_index_keys(k, cache, slots, k_scale=k_scale)
        else:
            pool_index_pages(cache, page_means, slots, k_scale=k_scale)

    arguments = torch.zeros(3, 4432, dtype=torch.uint8), torch.ones(1, 64), torch.tensor([1])
    write(*arguments)
    assert arguments[0].any()
    with pytest.raises(Exception, match=r"k_scale and \w+ must not be views of one buffer"):
        torch.compile(write, fullgraph=True)(*arguments)


def _store(cache, *others, **named):
    k = torch.arange(1.0, 129, device=cache.device).view(2, 64)
    store_index_keys(k, cache, torch.tensor([1, 70], device=cache.device), *others, **named)


def _with_tails(buffer):
    return buffer[:, :4352].view(-1, 64, 68), buffer[:, 4352:]


@pytest.mark.parametrize("inference", [False, True], ids=["plain", "inference"])
@pytest.mark.parametrize(
    ("shape", "write", "why"),
    [
        (
            (3, 64, 64),
            lambda x: _store(x.view(FP8), k_scale=x.new_zeros(3, 64, dtype=torch.float32)),
            r"cache is written, so it must not come from view\(dtype\)",
        ),
        (
            (3, 256),
            lambda x: _store(x.new_zeros(3, 64, 64, dtype=FP8), k_scale=x.view(torch.float32)),
            r"k_scale is written, so it must not come from view\(dtype\)",
        ),
        ((2, 3, 4432), lambda x: _store(*_with_tails(x[1])), "no room for a second layer"),
    ],
    ids=["cache-dtype", "scale-dtype", "layers-with-tails"],
)
def test_hisa_compile_refuses_views_that_it_would_get_wrong(device, shape, write, why, inference):
    with torch.inference_mode(inference):
        buffer = torch.zeros(shape, dtype=torch.uint8, device=device)
        with pytest.raises(Exception, match=f"ValueError: .*{why}"):
            torch.compile(write, backend=compiler_for(device), fullgraph=True)(buffer)
        assert not buffer.any()
        write(buffer)
        assert buffer.any()


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_hisa_compile_refuses_tails_of_layers_in_one_buffer(device, dynamic):
    """Reused for another layer, the graph would still write the first."""
    layers = torch.zeros(2, 3, 4432, dtype=torch.uint8, device=device)
    compiled = torch.compile(_store, backend=compiler_for(device), fullgraph=True, dynamic=dynamic)
    with pytest.raises(Exception, match=r"ValueError: .*no room for a second layer"):
        compiled(*_with_tails(layers[0]))


def test_hisa_compile_refuses_to_cut_an_input_that_has_an_offset(device):
    step = Step(SMALL, "packed", device, [(2, 900)])
    step.inputs["out"] = step.inputs["out"][1:]
    with pytest.raises(Exception, match=r"ValueError: out is written.* storage offset 100"):
        torch.compile(step.run, backend=compiler_for(device), fullgraph=True)(
            step.inputs, *step.held
        )


@pytest.mark.parametrize("dynamic", [slow_on_cpu(False), True], ids=["static", "dynamic"])
@pytest.mark.parametrize("views", ["outside", "inside"])
@pytest.mark.slow_on_model
def test_hisa_compile_writes_the_right_layer(backend, views, dynamic):
    def write(cache, page_means, layer, k, slots):
        if layer is not None:
            cache, page_means = cache[layer], page_means[layer]
        store_index_keys(k, cache, slots, page_means)

    tokens = torch.randn(2, 64, device=backend.device), torch.tensor([1, 70], device=backend.device)
    results = []
    compiled = torch.compile(
        write, backend=compiler_for(backend.device), fullgraph=True, dynamic=dynamic
    )
    for function in (write, compiled):
        held = [
            torch.zeros(5, 3, *shape, dtype=torch.uint8, device=backend.device)
            for shape in ((64, 68), (80,))
        ]
        for layer in (2, 3):
            given = (*held, layer) if views == "inside" else (*(x[layer] for x in held), None)
            function(*given, *tokens)
        results.append(held)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("setting", "layout", "dynamic"),
    up_to_level(
        [(ODD_EXACT, "split-tails", False)],
        [slow_on_cpu(SMALL, "packed", True)],
        [(SMALL, "split", False), (ODD_EXACT, "packed-tails", True)],
    ),
    ids=str,
)
@pytest.mark.slow_on_model
def test_hisa_compile_fullgraph(backend, setting, layout, dynamic):
    compiled = torch.compile(
        hisa_indexer_paged, backend=compiler_for(backend.device), fullgraph=True, dynamic=dynamic
    )
    other = [[2000, 2001, 2002], [1], [700], [9, 10, 11, 12]] if dynamic else [[7], [1299, 1300]]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed, lengths in enumerate([[[899, 900], [1300]], other]):
            if dynamic:  # sizes that are equal at first would share a symbol
                lengths = [*lengths, [5, 6, 7, 8, 9, 10]]
            batch = Batch(setting, layout, backend.device, lengths, seed=seed)
            batch.check(compiled(**batch.arguments()))


@pytest.mark.slow_on_model
def test_hisa_compile_a_dynamic_step_takes_new_lengths(backend):
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled = torch.compile(
            Step.run, backend=compiler_for(backend.device), fullgraph=True, dynamic=True
        )
        for requests in ([(4, 900), (1, 1300), (2, 70)], [(1, 2000), (5, 5), (2, 800), (1, 9)]):
            step = Step(SMALL, "packed", backend.device, requests)
            step.check(compiled(step, step.inputs, *step.held))


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["packed", "split"])
def test_hisa_compile_reduce_overhead_keeps_a_static_cache_in_place(device, layout, addresses):
    step = Step(SMALL, layout, device, [(2, 900), (1, 1300)])
    held = [tensor for tensor in step.held if tensor is not None]
    for tensor in (*held, step.inputs["out"]):
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(step.run, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        step.undo()
        step.check(compiled(step.inputs, *step.held))
    assert all({tensor.data_ptr() for tensor in held} <= seen for seen in addresses)
    trees = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert len(list(trees.get_roots())) == 1


@pytest.mark.parametrize("layout", ["split", slow_on_cpu("packed")])
@pytest.mark.parametrize("name", ["store", "pool", "index", "index_into"])
@pytest.mark.slow_on_model
def test_hisa_compile_opcheck(backend, layout, name, opcheck):
    step = Step(SMALL, layout, backend.device, [(2, 896), (1, 128)])
    for buffer in step.batch.cache.bytes():
        buffer.masked_fill_(buffer == 0xFF, 0)  # opcheck takes NaN for a difference
    (cache, *others), given = step.held, step.inputs
    batch = given["q"], cache, *(given[each] for each in Step.BATCH[1:]), *others
    if name == "store":
        opcheck(
            OPS.store_index_keys, given["k"], cache, given["slots"], *others, power_of_two=False
        )
    elif name == "pool":
        opcheck(OPS.pool_index_pages, cache, others[0], given["pages"], others[1])
    elif name == "index":
        opcheck(OPS.hisa_indexer_paged, *batch, **SMALL.paged)
    else:
        settings = SMALL.block_topk, SMALL.topk, SMALL.slots
        opcheck(OPS._hisa_indexer_paged_into, given["out"][:3], *batch, *settings)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", up_to_level([False], [], [True]))
def test_hisa_compile_refuses_a_layout_and_does_not_copy_it(dynamic):
    good = good_arguments("packed", "cpu")
    compiled = torch.compile(store_index_keys, fullgraph=True, dynamic=dynamic)
    for spoil, message in [(strided, "must be dense"), (unaligned, "address must be a multiple")]:
        with pytest.raises(Exception, match=f"cache is used in place, so its .*{message}"):
            call(compiled, good | {"cache": spoil(good["cache"])})


# The rows and the length of each request. A graph's batches have as many requests and rows.
REPLAYS = {
    "decoding": [
        [(2, 2), (2, 9), (2, 70), (2, 100)],
        [(1, 131_072), (5, 8193), (1, 5), (1, 40_000)],
        [(8, 20_000), (0, 0), (0, 0), (0, 0)],
        [(2, 0), (2, 0), (2, 0), (2, 0)],
        [(3, 2049), (1, 64), (2, 163_840), (2, 333)],
    ],
    "prefill": [
        [(200, 200), (200, 200), (200, 200)],
        [(598, 50_000), (1, 131_072), (1, 5)],
        [(63, 9000), (0, 0), (537, 537)],
    ],
    "long_prefill": [
        [(500, 500), (500, 500), (500, 500)],
        [(1498, 140_000), (1, 131_072), (1, 5)],
        [(700, 33_000), (100, 70_000), (700, 40_000)],
        [(1500, 1500), (0, 0), (0, 0)],
    ],
}


@pytest.mark.cuda
@pytest.mark.parametrize(
    "setting",
    [SMALL, ODD_EXACT, ODD, EXACT, PAGES_128, SMALL_PAGES, ODD_CANDIDATES, CANDIDATES],
    ids=str,
)
@pytest.mark.parametrize("layout", ["packed-tails", "split"])
@pytest.mark.parametrize("name", REPLAYS)
def test_hisa_compile_graph_replays_other_lengths_and_tables(device, setting, layout, name):
    # The warm-up is too short for most kernels, whose first launch is then in the capture.
    warm_up = Step(setting, layout, device, [(1, 1)])
    warm_up.run(warm_up.inputs, *warm_up.held)
    width = 2560 * max(64 // setting.page, 1)
    static = Step(setting, layout, device, REPLAYS[name][0], width=width)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = static.run(static.inputs, *static.held)

    for seed, requests in enumerate(REPLAYS[name], 1):
        step = Step(setting, layout, device, requests, width=width, seed=seed)
        for target, source in zip(tensors(static), tensors(step), strict=True):
            target.copy_(source)
        graph.replay()
        for target, source in zip(tensors(step), tensors(static), strict=True):
            target.copy_(source)
        step.check(out)


def tensors(step):
    return *step.inputs.values(), *step.batch.cache.bytes()
