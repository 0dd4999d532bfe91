"""`torch.compile`, export, `opcheck` and captured graphs."""

import pytest
import torch

from cann_ops_tilelang import dense_indexer_loss
from tests.attention.indexer_loss.dense import oracle
from tests.attention.indexer_loss.dense.inputs import LEAVES, documents, draw
from tests.backends import quick_compiler
from tests.levels import slow_on_cpu

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("no_stored_graphs")]

OPS = torch.ops.cann_ops_tilelang


@pytest.mark.parametrize("teacher", [(3, 576), slow_on_cpu((6, 2, 128))], ids=str)
def test_compile_trains_on_new_lengths(device, teacher):
    compiled = torch.compile(
        dense_indexer_loss, fullgraph=True, dynamic=True, backend=quick_compiler(device)
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths, keys in [((20, 9), 40), ((70,), 90)]:
            case = draw(device, documents(*lengths), teacher=teacher, keys=keys)
            case.with_sinks().check(compiled, factor=0.3)


def test_an_exported_program_decides_at_each_call_which_gradients_to_make(device):
    case = draw(device, documents(20, 9))

    class Loss(torch.nn.Module):
        def forward(self, tensors):
            return dense_indexer_loss(**tensors, softmax_scale=case.softmax_scale)

    exported = torch.export.export(Loss(), (case.tensors(),)).module()
    case.check(lambda **given: exported({name: given[name] for name in case.tensors()}))


@pytest.mark.parametrize("name", ["dense_indexer_loss", slow_on_cpu("_dense_indexer_loss")])
def test_opcheck(device, name, opcheck):
    case = draw(device, documents(7, 4)).with_sinks()
    for leaf in LEAVES:
        getattr(case, leaf).requires_grad_()
    opcheck(getattr(OPS, name), *vars(case).values(), *[True, True] * name.startswith("_"))


def test_the_public_schema():
    assert str(OPS.dense_indexer_loss.default._schema) == (
        "cann_ops_tilelang::dense_indexer_loss(Tensor q, Tensor k, Tensor weights, "
        "Tensor cu_seqlen_ks, Tensor cu_seqlen_ke, Tensor teacher_q, Tensor teacher_k, "
        "float softmax_scale, Tensor? lse=None, Tensor? row_weights=None) -> Tensor"
    )


@pytest.mark.cuda
def test_a_graph_replays_other_windows(device):
    draw(device, documents(1)).check()
    static, graph = draw(device, documents(300)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss, grads = static.with_gradients()
    for seed, lengths in enumerate([(300,), (1,) * 300, (70, 200, 30), (300,)], 1):
        case = draw(device, documents(*lengths), seed=seed)
        for name, source in case.tensors().items():
            getattr(static, name).copy_(source)
        graph.replay()
        oracle.check(case, loss, grads)
