"""`norm_rope` under `torch.compile` and graph capture."""

import functools

import pytest
import torch

from cann_ops_tilelang.attention.norm_rope.op import norm_rope
from tests.attention.norm_rope import oracle
from tests.attention.norm_rope.inputs import OUTPUT, QUERIES, make
from tests.levels import up_to_level

pytestmark = pytest.mark.compiled


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiler", up_to_level(["aot_eager"], [], ["inductor"]))
@pytest.mark.parametrize("shape", [QUERIES, OUTPUT], ids=["queries", "output"])
def test_one_compiled_graph_serves_every_length(device, shape, compiler):
    op = functools.partial(norm_rope, overwrite=True)
    compiled = torch.compile(op, backend=compiler, fullgraph=True, dynamic=True)
    for tokens, stance in (5, "default"), (11, "fail_on_recompile"):
        case = make(shape, tokens, 3, device)
        with torch.compiler.set_stance(stance):
            got = oracle.results(compiled, case)
        assert all(map(torch.equal, got, oracle.results(norm_rope, case)))


@pytest.mark.cuda
def test_a_graph_replays_both_passes(device):
    case = make(QUERIES, 9, 64, device)
    oracle.results(norm_rope, case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = oracle.results(norm_rope, case)
    case.x.neg_()
    graph.replay()
    oracle.check(results, case)
