"""What `attention_mass` refuses. It shares most checks with `sparse_mla`, whose tests have more."""

import re

import pytest
import torch

from cann_ops_tilelang import attention_mass
from tests.attention.mla.inputs import draw
from tests.attention.mla.mass.inputs import any_lse, arguments
from tests.attention.mla.test_arguments import like
from tests.backends import of_dtype
from tests.tensors import becomes, elsewhere


def good_arguments(device):
    case = draw(device, 3, 8, 6)
    return arguments(case, any_lse(case))


@pytest.mark.parametrize(
    ("error", "name", "change", "message"),
    [
        (TypeError, "lse", becomes(None), "lse must be a torch.Tensor, got NoneType"),
        (TypeError, "lse", of_dtype(torch.bfloat16), "lse must have dtype torch.float32, got"),
        (ValueError, "lse", like(8, 3), "lse must have shape [T, H] = [3, 8], got [8, 3]"),
        (ValueError, "lse", elsewhere, "lse must be on"),
        (TypeError, "kv", like(2, 64, 656, dtype=torch.uint8), "kv must have dtype torch.bfloat16"),
        (ValueError, "kv", like(9, 500), "the last size of kv, without rope, must be 576, got 500"),
        (ValueError, "q", like(3, 129, 576), "H, the second size of q, must be from 1 to 128"),
        (TypeError, "q_rope", becomes(1), "q_rope must be Tensor or None, got int"),
        (TypeError, "indices", of_dtype(torch.int64), "indices must have dtype torch.int32, got"),
        (ValueError, "indices", like(3, 8193), "K, the last size of indices, must be from 0 to"),
        (TypeError, "softmax_scale", becomes("1"), "softmax_scale must be a number, got str"),
        (ValueError, "softmax_scale", becomes(0.0), "softmax_scale must be positive"),
    ],
)
def test_a_bad_argument(device, error, name, change, message):
    given = good_arguments(device)
    with pytest.raises(error, match=re.escape(message)):
        attention_mass(**given | {name: change(given[name])})
