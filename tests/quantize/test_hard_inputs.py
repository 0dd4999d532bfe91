"""Values at the edges of rounding, and sizes past 32 bits."""

import pytest
import torch

from cann_ops_tilelang import quantize_fp8
from tests.levels import up_to_level
from tests.quantize.calls import FP8, ROUNDINGS, assert_quantized, check
from tests.quantize.inputs import wide_range


@pytest.mark.parametrize("dtype", up_to_level([torch.bfloat16], [], [torch.float32]), ids=str)
@ROUNDINGS
def test_the_absmax_of_a_long_vector_may_lie_anywhere(backend, dtype, power_of_two):
    columns = [0, 63, 64, 8191, 8192, 16_383, 16_384, 16_499]
    x = wide_range(len(columns), 16_500, dtype=dtype)
    x[range(len(columns)), columns] = -3 * x.abs().amax(1)
    check(x.to(backend.device), power_of_two)


@ROUNDINGS
def test_quotients_at_and_beside_every_tie_round_to_nearest_even(backend, power_of_two):
    """Multiplying by a reciprocal, or rounding twice, would move some of them across."""
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = torch.cat([(grid[1:] + grid[:-1]) / 2, torch.tensor([0.0, 448.0])])
    scales = torch.cat([2.0 ** torch.arange(-20, 20), torch.linspace(1, 2, 200)])
    x = ties * scales[:, None]
    beside = [(x.view(torch.int32) + step).view(torch.float32).nan_to_num() for step in (-1, 1)]
    check(torch.cat([x, -x, *beside]).to(backend.device), power_of_two)


@ROUNDINGS
def test_zero_keeps_its_sign_under_any_scale(backend, power_of_two):
    x = torch.zeros(3, 128)
    x[:, :5] = torch.tensor([-0.0, 1e-44, -1e-44, 1e-30, -1e-30])
    x[:, 5] = torch.tensor([0.3, 3e38, torch.inf])
    check(x.to(backend.device), power_of_two)


def test_an_exact_power_of_two_stays_and_the_next_number_doubles(backend):
    x = torch.zeros(3, 128)
    x[:, 5] = torch.tensor([56 - 2**-18, 56, 56 + 2**-17])
    assert quantize_fp8(x.to(backend.device), power_of_two=True)[1].tolist() == [0.125, 0.125, 0.25]


@pytest.mark.large
def test_offsets_past_32_bits(backend):
    x = wide_range(64, 128).to(backend.device)
    values, scale = quantize_fp8(x.repeat(2**31 // x.numel() + 2, 1, 1))
    assert_quantized((values[-1], scale[-1]), x)
    assert (values.view(torch.int64) == values.view(torch.int64)[-1]).all()
    assert (scale == scale[-1]).all()
