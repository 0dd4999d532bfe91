"""Calls the quantiser and holds its result against the oracle's, bit for bit."""

import pytest
import torch

from cann_ops_tilelang import quantize_fp8
from tests.quantize import oracle

FP8 = torch.float8_e4m3fn

ROUNDINGS = pytest.mark.parametrize("power_of_two", [False, True])


def assert_quantized(result, x, power_of_two=False):
    values, scale = result
    assert (values.dtype, scale.dtype) == (FP8, torch.float32)
    got = values.detach().cpu().view(torch.uint8), scale.detach().cpu().view(torch.int32)
    torch.testing.assert_close(got, oracle.quantize(x, power_of_two), rtol=0, atol=0)


def check(x, power_of_two=False):
    assert_quantized(quantize_fp8(x, power_of_two=power_of_two), x, power_of_two)
