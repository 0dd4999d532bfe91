"""`torch.compile`, export, `opcheck` and captured graphs."""

import pytest
import torch

from cann_ops_tilelang import indexer_loss
from tests.attention.indexer_loss.sparse import oracle
from tests.attention.indexer_loss.sparse.inputs import LEAVES, draw
from tests.attention.mla.inputs import Random
from tests.backends import quick_compiler
from tests.levels import slow_on_cpu

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.slow_on_model,
    pytest.mark.usefixtures("no_stored_graphs"),
]

OPS = torch.ops.cann_ops_tilelang


def test_compile_trains_on_new_lengths(device):
    compiled = torch.compile(
        indexer_loss, fullgraph=True, dynamic=True, backend=quick_compiler(device)
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens, count, keys in [(5, 70, 300), (11, 130, 200)]:
            offsets = torch.arange(tokens, device=device)
            draw(device, tokens, count, keys=keys, offsets=offsets).check(compiled, factor=0.3)
    with torch.no_grad():
        oracle.check(case := draw(device, 5, 70), case.run(compiled))


def test_an_exported_program_decides_at_each_call_which_gradients_to_make(device):
    class Loss(torch.nn.Module):
        def forward(self, q, k, weights, indices, target, offsets, row_weights):
            lists = {"offsets": offsets, "row_weights": row_weights}
            return indexer_loss(q, k, weights, indices, target, **lists)

    case = draw(device, 5, 70)
    case.check(torch.export.export(Loss(), (), vars(case)).module())


@pytest.mark.parametrize("name", ["indexer_loss", slow_on_cpu("_indexer_loss"), "_scale_gradients"])
def test_opcheck(device, name, opcheck):
    # With one query for each key, the order of the atomics changes nothing.
    indices = torch.arange(27, dtype=torch.int32, device=device).view(3, 9)
    case = draw(device, 3, 9, keys=27, indices=indices, offsets=indices[0, :3] * 0)
    if name == "_scale_gradients":
        opcheck(
            OPS._scale_gradients,
            case.target[0, 1],
            case.q,
            None,
            case.weights,
            *[torch.bfloat16] * 2,
        )
        return
    for leaf in LEAVES:
        getattr(case, leaf).requires_grad_()
    opcheck(getattr(OPS, name), *vars(case).values(), *[True, True] * name.startswith("_"))


def test_the_public_schema():
    assert str(OPS.indexer_loss.default._schema) == (
        "cann_ops_tilelang::indexer_loss(Tensor q, Tensor k, Tensor weights, Tensor indices, "
        "Tensor target, Tensor? offsets=None, Tensor? row_weights=None) -> Tensor"
    )


@pytest.mark.cuda
def test_a_graph_replays_other_contents(device):
    def drawn(seed):
        return draw(device, 140, 1100, seed=seed, offsets=Random(device, seed).integers(-9, 9, 140))

    draw(device, 1, 1).check()
    static, graph = drawn(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss, grads = static.with_gradients()
    for seed, length in enumerate([1100, 0, 70, 1100], 1):
        case = drawn(seed)
        case.indices[:, length:] = -1
        for name, source in case.tensors().items():
            getattr(static, name).copy_(source)
        graph.replay()
        oracle.check(case, loss, grads)
