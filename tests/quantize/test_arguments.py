"""The arguments that the quantiser refuses."""

import re

import pytest
import torch

from cann_ops_tilelang import quantize_fp8

BAD_ARGUMENTS = {
    "x must be a torch.Tensor, got list": (TypeError, {"x": [1.0]}),
    "power_of_two must be True or False, got int": (TypeError, {"power_of_two": 1}),
    "x must have dtype torch.bfloat16, torch.float16 or torch.float32, got torch.float64": (
        TypeError,
        {"x": torch.ones(3).double()},
    ),
    "x must have shape [..., D] with D at least 1, got []": (ValueError, {"x": torch.ones(())}),
    "with D at least 1, got [3, 0]": (ValueError, {"x": torch.ones(3, 0)}),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_are_named(message):
    error, arguments = BAD_ARGUMENTS[message]
    with pytest.raises(error, match=re.escape(message)):
        quantize_fp8(**{"x": torch.ones(3)} | arguments)
