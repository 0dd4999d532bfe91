"""`torch.compile`, `opcheck` and captured graphs."""

import pytest
import torch

from cann_ops_tilelang import attention_mass
from tests.attention.mla.inputs import ROWS, Case, Random, draw
from tests.attention.mla.mass import oracle
from tests.attention.mla.mass.inputs import any_lse, arguments, check
from tests.backends import quick_compiler

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.slow_on_model,
    pytest.mark.usefixtures("no_stored_graphs"),
]

OPS = torch.ops.cann_ops_tilelang


def test_compile_takes_new_lengths_of_a_model_that_trains(device):
    compiled = torch.compile(
        attention_mass, fullgraph=True, dynamic=True, backend=quick_compiler(device)
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens, count, rows in [(5, 70, 2 * ROWS), (11, 130, ROWS)]:
            case = draw(device, tokens, 8, count, "split", rows=rows)
            case.q.requires_grad_()
            check(case, function=compiled)


@pytest.mark.parametrize("name", ["attention_mass", "_attention_mass"])
def test_opcheck(device, name, opcheck):
    random = Random(device)
    case = Case(random.normal(3, 16, 576), random.normal(20, 576), random.integers(-2, 20, 3, 9))
    given = case.q, case.kv, case.indices, any_lse(case), 0.04, None, None, None
    opcheck(getattr(OPS, name), *given)


def test_the_public_schema():
    assert str(OPS.attention_mass.default._schema) == (
        "cann_ops_tilelang::attention_mass(Tensor q, Tensor kv, Tensor indices, Tensor lse, "
        "float softmax_scale, Tensor? rope=None, Tensor? offsets=None, Tensor? q_rope=None) "
        "-> Tensor"
    )


@pytest.mark.cuda
def test_a_graph_replays_other_contents(device):
    check(draw(device, 1, 128, 1))
    static, graph = draw(device, 140, 128, 1100), torch.cuda.CUDAGraph()
    lse = any_lse(static)
    with torch.cuda.graph(graph):
        mass = attention_mass(**arguments(static, lse))
    for seed, length in enumerate([1100, 0, 70, 1100], 1):
        case = draw(device, 140, 128, 1100, seed=seed)
        case.indices[:, length:] = -1
        for name, source in case.tensors().items():
            getattr(static, name).copy_(source)
        graph.replay()
        oracle.check(case, lse, mass)
