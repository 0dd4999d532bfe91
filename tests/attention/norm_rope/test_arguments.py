"""What `norm_rope` refuses."""

import re

import pytest
import torch

from cann_ops_tilelang.attention.norm_rope.op import norm_rope
from tests.attention.norm_rope.inputs import ODD, make
from tests.tensors import becomes

BAD = [
    ("x", lambda t: t[0], ValueError, "x must have shape [tokens, heads, D], got [3, 22]"),
    ("x", lambda t: t[..., 1:], ValueError, "must be even, got 21 and 6"),
    ("x", lambda t: t[..., :4], ValueError, "cos' width R must be from 2 to 4, got 6"),
    ("x", lambda t: t.repeat(1, 1, 47), ValueError, "D must be from 2 to 1024, got 1034"),
    ("x", torch.Tensor.double, TypeError, "x must have dtype"),
    ("cos", lambda t: t[:1], ValueError, "cos must have shape [tokens, R] = [5, 6], got [1, 6]"),
    ("sin", lambda t: t[:, :4], ValueError, "sin must have shape [tokens, R] = [5, 6]"),
    ("sin", torch.Tensor.half, TypeError, "sin must have dtype torch.float32, got torch.float16"),
    ("sin", lambda t: t.to("meta"), ValueError, "sin must be on cpu"),
    ("cos", torch.Tensor.requires_grad_, ValueError, "cos must not require one"),
    ("eps", becomes(-1.0), ValueError, "eps must be from 0 to 1e30, or None, got -1.0"),
]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD)
def test_a_bad_argument_is_named(name, spoil, error, message, overwrite):
    case = make(ODD, 5, 3)
    with pytest.raises(error, match=re.escape(message)):
        case._replace(**{name: spoil(getattr(case, name))}).call(norm_rope, overwrite=overwrite)
