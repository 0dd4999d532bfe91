"""RoPE against its definition."""

import pytest
import torch

from cann_ops_tilelang.attention.nsa.compression import positions
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    DEFAULT,
    SMALL,
    qkv,
)
from tests.attention.nsa.oracle import rope


@pytest.mark.parametrize("build", [DEFAULT, SMALL], ids=str)
def test_rope_is_exact_at_any_position(device, build):
    position = torch.tensor([0, 1, 77, 131_071, 2**24 - 1], dtype=torch.int32, device=device)
    oracle.assert_matches(
        lambda x: positions.rotate(x, position, 5e5),
        lambda x: rope(x, position, 5e5),
        qkv(build, 5, device)[:1],
        "x",
    )
