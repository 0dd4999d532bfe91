"""What `dense_indexer_loss` refuses. The sparse loss's tests cover the indexer's own shapes."""

import math
import re

import pytest
import torch

from cann_ops_tilelang import dense_indexer_loss
from cann_ops_tilelang.testing import ascend_model
from tests.attention.indexer_loss.dense.inputs import documents, draw
from tests.attention.mla.test_arguments import like
from tests.backends import of_dtype
from tests.tensors import becomes, elsewhere


def good_case(device):
    return draw(device, documents(3), teacher=(4, 576), keys=9).with_sinks()


def check_refusal(device, error, changes, message):
    arguments = vars(good_case(device))
    arguments |= {name: change(arguments[name]) for name, change in changes.items()}
    with pytest.raises(error, match=re.escape(message)):
        dense_indexer_loss(**arguments)


@pytest.mark.parametrize("name", good_case("cpu").tensors())
def test_each_tensor_has_its_dtype_and_the_device_of_q(device, name):
    check_refusal(device, TypeError, {name: becomes([1])}, f"{name} must be")
    check_refusal(device, TypeError, {name: of_dtype(torch.float64)}, f"{name} must have dtype")
    if name != "q":
        check_refusal(device, ValueError, {name: elsewhere}, f"{name} must be on")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": like(9, 64)}, "k must have shape [N, D] = [9, 128], got [9, 64]"),
        ({"cu_seqlen_ks": like(4)}, "cu_seqlen_ks must have shape [T] = [3], got [4]"),
        ({"cu_seqlen_ke": like(3, 1)}, "cu_seqlen_ke must have shape [T] = [3], got [3, 1]"),
        ({"teacher_q": like(3, 576)}, "teacher_q must have shape [T, heads, Dt], got [3, 576]"),
        ({"teacher_q": like(2, 4, 576)}, "teacher_q must have shape [T, heads, Dt] = [3, 4, 576]"),
        ({"teacher_k": like(8, 576)}, "or [N, Dt] = [9, 576], got [8, 576]"),
        ({"teacher_k": like(9, 512)}, "or [N, Dt] = [9, 576], got [9, 512]"),
        ({"teacher_k": like(1, 9, 1, 576)}, "teacher_k must have shape [N, kv heads, Dt] or"),
        ({"teacher_k": like(9, 2, 64)}, "[N, kv heads, Dt] = [9, 2, 576], got [9, 2, 64]"),
        ({"teacher_k": like(9, 3, 576)}, "must divide the 4 heads of teacher_q, got 3"),
        ({"teacher_k": like(9, 0, 576)}, "must divide the 4 heads of teacher_q, got 0"),
        ({"teacher_q": like(3, 0, 576)}, "heads, the second size of teacher_q, must be from 1"),
        ({"lse": like(4, 3)}, "lse must have shape [T, heads] = [3, 4], got [4, 3]"),
        *[
            ({"softmax_scale": becomes(scale)}, "softmax_scale must be positive")
            for scale in (0, -1.0, math.inf, math.nan)
        ],
    ],
)
def test_shapes_and_the_scale(device, changes, message):
    check_refusal(device, ValueError, changes, message)


def test_the_scale_is_a_number(device):
    check_refusal(device, TypeError, {"softmax_scale": becomes(None)}, "softmax_scale must be a")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        (TypeError, {"teacher_q": of_dtype(torch.float32)}, "must have dtype torch.bfloat16, got"),
        (ValueError, {"teacher_q": like(3, 129, 576)}, "must be from 1 to 128, got 129"),
        (ValueError, {"teacher_k": like(9, 1, 576)}, "must be 64, 128, 192 or 256, got 576"),
        (
            ValueError,
            {"teacher_q": like(3, 4, 128), "teacher_k": like(9, 128)},
            "Dt, the last size of a latent teacher_k, must be 512 or 576, got 128",
        ),
    ],
)
def test_what_only_the_cpu_takes(device, error, changes, message):
    check_refusal(device, error, changes, message)


@pytest.mark.ascend
def test_ascend_has_no_kernels():
    with ascend_model(), pytest.raises(NotImplementedError, match="dense_indexer_loss has no Asc"):
        good_case("cpu").run()
