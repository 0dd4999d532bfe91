"""What `indexer_loss` refuses."""

import re

import pytest
import torch

from cann_ops_tilelang import indexer_loss
from tests.attention.indexer_loss.sparse.inputs import draw
from tests.attention.mla.test_arguments import like
from tests.backends import of_dtype
from tests.tensors import becomes, elsewhere


def good_arguments(device):
    return draw(device, 3, 6, keys=9, offsets=torch.arange(3, device=device)).tensors()


def check_refusal(device, error, changes, message):
    arguments = good_arguments(device)
    arguments |= {name: change(arguments[name]) for name, change in changes.items()}
    with pytest.raises(error, match=re.escape(message)):
        indexer_loss(**arguments)


@pytest.mark.parametrize("name", good_arguments("cpu"))
def test_each_argument_is_a_tensor_of_its_dtype(device, name):
    check_refusal(device, TypeError, {name: becomes([1])}, f"{name} must be")
    check_refusal(device, TypeError, {name: of_dtype(torch.int16)}, f"{name} must have dtype")


@pytest.mark.parametrize("name", list(good_arguments("cpu"))[1:])
def test_all_are_on_one_device(device, name):
    check_refusal(device, ValueError, {name: elsewhere}, f"{name} must be on")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": like(3, 128)}, "q must have shape [T, H, D], got [3, 128]"),
        ({"k": like(9, 1, 128)}, "k must have shape [N, D], got [9, 1, 128]"),
        ({"k": like(9, 64)}, "k must have shape [N, D] = [9, 128], got [9, 64]"),
        ({"k": like(2**24 + 1, 128, strides=(0, 1))}, "N, the first size of k, must be from 0 to"),
        ({"weights": like(3, 32)}, "weights must have shape [T, H] = [3, 64], got [3, 32]"),
        ({"indices": like(2, 6)}, "indices must have shape [T, K] = [3, 6], got [2, 6]"),
        ({"indices": like(3, 2, 6)}, "indices must have shape [T, 1, K]"),
        ({"indices": like(3, 8193)}, "K, the last size of indices, must be from 0 to 8192"),
        ({"target": like(3, 5)}, "target must have shape [T, K] = [3, 6], got [3, 5]"),
        ({"offsets": like(4)}, "offsets must have shape [T] = [3], got [4]"),
        ({"row_weights": like(3, 1)}, "row_weights must have shape [T] = [3], got [3, 1]"),
    ],
)
def test_shapes(device, changes, message):
    check_refusal(device, ValueError, changes, message)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        (TypeError, {"q": of_dtype(torch.float32)}, "q must have dtype torch.bfloat16, got"),
        (ValueError, {"q": like(3, 65, 128)}, "H, the second size of q, must be from 1 to 64"),
        (ValueError, {"q": like(3, 64, 96)}, "D, the last size of q, must be 32, 64 or 128"),
    ],
)
def test_what_only_the_cpu_takes(device, error, changes, message):
    check_refusal(device, error, changes, message)


def test_there_is_no_second_derivative(device):
    case = draw(device, 3, 6)
    q = case.q.requires_grad_()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(case.run(), q, create_graph=True)
