"""The indexer under `torch.compile`, export and opcheck, and in captured graphs."""

import io
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa.bad_arguments import BAD_ARGUMENTS, bad_call
from tests.attention.hisa.calls import OP, SMALL, options, run, small_inputs
from tests.attention.hisa.inputs import integers, sample, scattered
from tests.attention.hisa.oracle import Oracle
from tests.attention.hisa.packed import OFFSETS, Packed
from tests.attention.hisa.paged import engine
from tests.attention.hisa.paged.engine import BOTH_MODES, ODD_EXACT
from tests.backends import compiler_for
from tests.levels import level, up_to_level

pytestmark = pytest.mark.compiled


class Indexer(torch.nn.Module):
    """The op between two others, as it would be in a model."""

    def __init__(self, **kwargs):
        super().__init__()
        self.kwargs = kwargs

    def forward(self, q, k, k_scale, weights, starts, ends):
        return hisa_indexer(q, k, k_scale, weights * 2, starts, ends, **self.kwargs) + 1


def assert_indexed(out, inputs):
    Oracle(inputs, **SMALL).assert_equal(out - 1)


@pytest.mark.parametrize("rows", [0, 5])
def test_hisa_compile_opcheck(backend, rows, opcheck):
    opcheck(OP, *small_inputs(backend, rows), **SMALL)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
def test_hisa_compile_fullgraph(backend, dynamic):
    counter = CompileCounterWithBackend(compiler_for(backend.device))
    compiled = torch.compile(Indexer(**SMALL), backend=counter, fullgraph=True, dynamic=dynamic)
    shapes = [(9, 2000), (21, 300), (5, 90)] if dynamic else [(9, 2000)] * 2
    for seed, shape in enumerate(shapes):
        inputs = small_inputs(backend, *shape, seed)
        assert_indexed(compiled(*inputs), inputs)
    assert counter.frame_count == 1


@pytest.mark.usefixtures("fresh_compiler")
def test_hisa_compile_settings_as_arguments(backend):
    compiled = torch.compile(hisa_indexer, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = small_inputs(backend)
    for kwargs in (SMALL, options(64, 6, 512), options(64, 2, 100)):
        Oracle(inputs, **kwargs).assert_equal(compiled(*inputs, **kwargs))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("message", list(BAD_ARGUMENTS)[:: (4, 4, 1)[level()]])
def test_hisa_compile_keeps_error_messages(backend, message, dynamic):
    compiled = torch.compile(hisa_indexer, backend="eager", fullgraph=True, dynamic=dynamic)
    with pytest.raises(Exception, match=re.escape(message)):
        compiled(**bad_call(backend, message))


@pytest.mark.usefixtures("fresh_compiler")
def test_hisa_compile_names_the_value_of_a_symbolic_setting(backend):
    compiled = torch.compile(hisa_indexer, backend="eager", fullgraph=True, dynamic=True)
    with pytest.raises(Exception, match="beside candidate_topk, got 6:"):
        compiled(*small_inputs(backend), block_topk=6, candidate_topk=8192)


def test_hisa_compile_export(backend):
    rows, keys = {0: torch.export.Dim("rows")}, {0: torch.export.Dim("keys", max=2**24)}
    exported = torch.export.export(
        Indexer(**SMALL),
        tuple(small_inputs(backend)),
        dynamic_shapes=(rows, keys, keys, rows, rows, rows),
    )
    assert OP.default in [node.target for node in exported.graph.nodes]
    file = io.BytesIO()
    torch.export.save(exported, file)
    inputs = small_inputs(backend, 14, 777, seed=1)
    assert_indexed(torch.export.load(file).module()(*inputs), inputs)


@pytest.mark.cuda
@pytest.mark.usefixtures("fresh_compiler")
def test_hisa_compile_reduce_overhead_with_new_addresses(backend):
    compiled = torch.compile(Indexer(**SMALL), fullgraph=True, mode="reduce-overhead")
    every_input = [small_inputs(backend, seed=seed) for seed in range(5)]
    for inputs in every_input:
        assert_indexed(compiled(*inputs), inputs)
    trees = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert len(list(trees.get_roots())) == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("setting", "rows", "keys"),
    [((128, 64, 2048), 7000, 20_000), ((128, 64, 2048), 40, 1000), ((32, 37, 333), 40, 5000)],
    ids=["radix-4", "all-fit", "general"],
)
def test_hisa_compile_graph_replays_changed_values(backend, setting, rows, keys):
    def draw(seed):
        return integers(scattered(rows, keys, seed), keys, setting[0], 32, 128, seed)

    kwargs = options(*setting)
    # The warm-up is too short for most stages, whose first launch is then in the capture.
    run(backend, integers([(0, 1)], 1, setting[0], 32, 128), **kwargs)
    static = draw(0).to("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        out = hisa_indexer(*static, **kwargs)
    for inputs in map(draw, (1, 2)):
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source)
        out.fill_(-7)
        graph.replay()
        Oracle(inputs, **kwargs).assert_equal(out, sample(rows, 16))


@pytest.mark.parametrize("setting", up_to_level([ODD_EXACT], [], [engine.SMALL]), ids=str)
@pytest.mark.slow_on_model
def test_hisa_compile_opcheck_with_sequence_offsets(backend, setting, opcheck):
    packed = Packed(OFFSETS["plain"], 5000, 5, setting, backend.device)
    opcheck(torch.ops.cann_ops_tilelang.hisa_indexer, *packed.arguments, **setting.flat)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("setting", "dynamic"), [(engine.SMALL, False), (ODD_EXACT, True)], ids=str
)
@pytest.mark.slow_on_model
def test_hisa_compile_fullgraph_with_sequence_offsets(backend, setting, dynamic):
    compiled = torch.compile(
        hisa_indexer, backend=compiler_for(backend.device), fullgraph=True, dynamic=dynamic
    )
    other = ([0, 700, 1500], 2000, 12) if dynamic else ([9, 700, 0, 1500, 2222], 5000, 9)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(OFFSETS["plain"], 5000, 9), other]:
            packed = Packed(*shape, setting, backend.device)
            packed.check(compiled(*packed.arguments, **setting.flat))


@pytest.mark.cuda
@BOTH_MODES
@pytest.mark.parametrize("rows", [12, 1100])
def test_hisa_compile_graph_replays_other_offsets_and_windows(device, setting, rows):
    Packed([0], 1, 1, setting, device).check()
    static = Packed([0, 0, 0, 0], 30_000, rows, setting, device).arguments
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = hisa_indexer(*static, **setting.flat)
    for seed, offsets in enumerate([[0, 77, 20_001, 30_000], [5, 9000, -1, -1]], 1):
        packed = Packed(offsets, 30_000, rows, setting, device, seed)
        for target, source in zip(static, packed.arguments, strict=True):
            target.copy_(source)
        out.fill_(-7)
        graph.replay()
        packed.check(out)
