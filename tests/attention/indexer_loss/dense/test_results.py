"""The loss and its gradients on ordinary inputs."""

import pytest
import torch

from cann_ops_tilelang import attention_mass, indexer_loss, sparse_mla
from tests.attention.indexer_loss.dense import oracle
from tests.attention.indexer_loss.dense.inputs import documents, draw
from tests.attention.mla.inputs import Random, large, same_bits
from tests.tensors import strided, transposed, unaligned

SHORT = documents(20, 9)


@pytest.mark.parametrize("has_lse", [True, False], ids=["lse", "no_lse"])
@pytest.mark.parametrize(
    ("lengths", "indexer", "teacher"),
    [
        ((70, 3, 65), (5, 128), (3, 576)),
        ((70,), (1, 64), (2, 512)),
        ((66,), (3, 32), (9, 3, 64)),
        ((40,), (2, 128), (2, 2, 128)),
        ((40,), (2, 64), (4, 2, 192)),
        ((40,), (2, 32), (3, 1, 256)),
        large((700, 130, 257), (64, 128), (128, 576)),
        large((600, 200), (32, 128), (64, 576)),
        large((900,), (47, 64), (64, 512)),
        large((500, 300), (8, 32), (9, 3, 64)),
        large((500, 300), (64, 128), (32, 8, 128)),
        large((500, 300), (16, 64), (128, 128, 192)),
        large((500, 300), (64, 32), (8, 1, 256)),
    ],
    ids=str,
)
def test_the_loss_and_its_gradients(device, lengths, indexer, teacher, has_lse):
    case = draw(device, documents(*lengths), indexer, teacher)
    (case.with_sinks() if has_lse else case).check()


@pytest.mark.parametrize("teacher", [(130, 24), (6, 2, 10)], ids=str)
def test_the_cpu_takes_fp32_and_any_sizes(teacher):
    case = draw("cpu", documents(150), (70, 24), teacher)
    names = "q", "k", "teacher_q", "teacher_k"
    case.but(**{name: getattr(case, name).float() * 1.001 for name in names}).check()


def test_bf16_weights_and_no_row_weights(device):
    case = draw(device, SHORT, row_weights=None)
    case.but(weights=case.weights.bfloat16()).check()


@pytest.mark.parametrize("dtypes", [(torch.int32, torch.int64), (torch.int64, torch.int32)])
def test_any_windows(device, dtypes):
    """They overlap, are out of order, end before they start, and reach past the keys."""
    random = Random(device)
    windows = [random.integers(-50, 450, 150).to(dtype) for dtype in dtypes]
    draw(device, windows, keys=400).check()


@pytest.mark.parametrize("layout", [strided, transposed, unaligned])
def test_any_layout(device, layout):
    case = draw(device, SHORT).with_sinks()
    case.but(**{name: layout(x) for name, x in case.tensors().items()}).check()


def test_slices_and_heads_that_come_first(device):
    case = draw(device, SHORT, teacher=(4, 2, 128))
    names = "q", "teacher_q", "teacher_k"
    views = {
        name: getattr(case, name).transpose(0, 1).contiguous().transpose(0, 1) for name in names
    }
    case.but(**views, k=case.k.repeat(1, 2)[:, 128:]).check()


@pytest.mark.parametrize("factor", [-3.0, 2.0**-20])
def test_the_gradients_follow_that_of_the_loss(device, factor):
    draw(device, SHORT).check(factor=factor)


@pytest.mark.parametrize("names", [("q",), ("k",), ("weights",)], ids="+".join)
def test_some_gradients_alone(device, names):
    draw(device, documents(100, 40)).check(names=names)


def test_the_loss_alone(device):
    case = draw(device, documents(100, 40))
    oracle.check(case, case.run())


def test_the_teacher_and_the_row_weights_get_no_gradient(device):
    case = draw(device, SHORT).with_sinks()
    for tensor in (case.teacher_q, case.teacher_k, case.lse, case.row_weights):
        tensor.requires_grad_()
    assert not case.run().requires_grad


def test_the_inputs_stay_as_they_were(device):
    case = draw(device, SHORT).with_sinks()
    before = {name: x.clone() for name, x in case.tensors().items()}
    case.with_gradients()
    assert all(same_bits(x, before[name]) for name, x in case.tensors().items())


def test_it_is_the_sparse_loss_of_all_the_keys():
    case = draw("cpu", SHORT)
    indices = oracle.as_lists(case).indices.int()
    teacher = case.teacher_q, case.teacher_k, indices
    _, lse = sparse_mla(*teacher, case.softmax_scale, return_lse=True)
    target = attention_mass(*teacher, lse, case.softmax_scale)
    loss = indexer_loss(case.q, case.k, case.weights, indices, target, row_weights=case.row_weights)
    torch.testing.assert_close(case.run(), loss)
