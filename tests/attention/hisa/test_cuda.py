"""What can be checked of the CUDA back end without a GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang._cuda import ADA, HOPPER, compiler
from cann_ops_tilelang.attention.hisa.contract import BLOCK_SIZES, HEAD_DIMS, Settings
from cann_ops_tilelang.attention.hisa.cuda import programs
from cann_ops_tilelang.attention.hisa.cuda.plan import POOLED_TILE, Schedule, make_plan
from cann_ops_tilelang.attention.hisa.widening import Widths

FACTOR_DTYPES = (torch.float32, torch.float8_e8m0fnu), (torch.float32, torch.bfloat16)


@pytest.mark.parametrize(("arch", "instruction"), [(HOPPER, "wgmma_rs"), (ADA, "mma_sync")])
def test_scores_come_from_fp8_tensor_cores(arch, instruction):
    source = compiler.source(programs.every(arch)["score_tokens"](), arch)
    assert f"{instruction}<tl::DataType::kFloat8_e4m3, tl::DataType::kFloat8_e4m3," in source


@settings(max_examples=500)
@given(
    data=st.data(),
    rows=st.integers(1, 2**24),
    keys=st.integers(1, 2**21) | st.just(2**21),
    block_size=st.sampled_from(BLOCK_SIZES),
)
def test_property_the_workspace_is_bounded_and_large_enough(data, rows, keys, block_size):
    block_topk = data.draw(st.integers(2, 32_768 // block_size))
    schedule = Schedule()
    heads = data.draw(st.integers(1, 64) | st.just(64))
    widths = Widths.of(
        heads, *(data.draw(st.sampled_from(each)) for each in (HEAD_DIMS, *FACTOR_DTYPES))
    )
    plan = make_plan(rows, keys, widths, Settings(block_size, block_topk, 1), schedule)
    assert plan.workspace.nbytes <= 240 * 2**20

    kept = min(plan.blocks, block_topk)
    assert plan.width >= max(kept * block_size, plan.pooled_tiles * POOLED_TILE)
    for tiles, tiles_per_row in ((plan.blocks, kept), (plan.pooled_tiles, plan.pooled_tiles)):
        pieces = plan.group_rows * tiles_per_row // schedule.piece_rows + tiles
        assert plan.slots >= tiles * plan.group_rows + pieces
