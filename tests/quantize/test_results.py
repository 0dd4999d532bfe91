"""The quantiser's results on every back end, for any dtype, shape and layout."""

import pytest
import torch

from tests.levels import slow_on_model, up_to_level
from tests.quantize.calls import ROUNDINGS, check
from tests.quantize.inputs import special, wide_range

DTYPES = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, slow_on_model(torch.float16), torch.float32], ids=str
)


@DTYPES
@ROUNDINGS
def test_every_byte_is_the_oracles(backend, dtype, power_of_two):
    rows = 20_001 if backend.large else 701
    x = torch.cat([wide_range(rows, 128, dtype=dtype), special(128, dtype)])
    check(x.to(backend.device), power_of_two)


@pytest.mark.parametrize(
    "dim",
    up_to_level(
        map(slow_on_model, [1, 64]),
        [33, slow_on_model(7168), 16_500],
        [2, 32, 100, 576, 8192, 8193, 70_001],
    ),
)
def test_any_length_of_vector(backend, dim):
    check(torch.cat([wide_range(37, dim), special(dim, torch.bfloat16)]).to(backend.device))


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (5, 7, 3)], ids=str)
def test_any_leading_shape(backend, shape):
    check(wide_range(*shape, 128).to(backend.device))


def test_any_layout_is_accepted_and_left_unchanged(backend):
    base = wide_range(260, 260).to(backend.device)
    before = base.clone()
    unaligned = base.flatten()[1 : 1 + 9 * 128].view(9, 128)
    for x in (base[:, :128], base[:, :256:2], base[:128].T, base[0, :128].expand(4, -1), unaligned):
        check(x)
    assert torch.equal(base, before)


def test_autocast_changes_nothing(backend):
    with torch.autocast(backend.device, torch.bfloat16):
        check(wide_range(9, 128, dtype=torch.float32).to(backend.device))
