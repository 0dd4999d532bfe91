"""Which calls with a cache run the decoding kernels. No GPU is needed."""

import pytest

from cann_ops_tilelang.attention.nsa.contract import Settings
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.decode.cuda.plan import MAX_SPLITS, make_step_plan


@pytest.mark.parametrize(
    ("tokens", "sequences", "capacity", "decodes"),
    [
        (1, 1, 2**24, True),
        (64, 64, 8192, True),
        (4096, 1, 8192, False),
        (60, 1, 2**24, False),
        (70_000, 70_000, 16, False),
    ],
)
def test_which_calls_are_decoded(tokens, sequences, capacity, decodes):
    plan = make_step_plan(
        Heads(8, 4, 128, "bfloat16"), Settings(), tokens, sequences, capacity, 132
    )
    assert (plan.splits is not None) == decodes
    assert all(1 <= count <= MAX_SPLITS for count in plan.splits or ())
