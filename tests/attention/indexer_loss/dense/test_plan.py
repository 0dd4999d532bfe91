"""The host's plan. No GPU is needed."""

import pytest

from cann_ops_tilelang.attention.hisa.contract import MAX_HEADS, MAX_KEYS
from cann_ops_tilelang.attention.indexer_loss.dense.contract import MAX_TEACHER_HEADS
from cann_ops_tilelang.attention.indexer_loss.dense.cuda import plan

LENGTHS = [1, 65, 8192, 262_144, 360_449, 10**6, MAX_KEYS]


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("keys", LENGTHS)
def test_a_row_group_fits_whatever_its_windows(tokens, keys):
    made = plan.plan_for(tokens, keys, MAX_HEADS, MAX_TEACHER_HEADS)
    strips = made.workspace.ends["masses"] * 16 // (4 * plan.TILE_KEYS)
    assert 0 < made.min_height * -(-keys // plan.TILE_KEYS) <= strips
    assert made.chunk_rows <= made.min_height * plan.MAX_GROUPS
    assert made.min_height == plan.GROUP_ROWS or keys > 360_448
    fp32_weights = 4 * made.chunk_rows * MAX_HEADS
    assert made.workspace.nbytes + fp32_weights < 256 * 2**20


def test_a_short_call_takes_little():
    assert plan.plan_for(512, 512, 64, 128).workspace.nbytes <= 4 * 2**20
