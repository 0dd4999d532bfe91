"""The CUDA back end's plan, which needs no GPU, and its kernels for other GPUs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import block_sparse_attention, xattention_prefill, xattn_estimate
from cann_ops_tilelang.attention.xattention import contract
from cann_ops_tilelang.attention.xattention.agreement import estimate_in_stages
from cann_ops_tilelang.attention.xattention.cuda.plan import (
    TILE_COLUMNS,
    TILE_ROWS,
    Grid,
    make_plan,
)
from tests.attention.xattention.oracle import assert_attention, assert_estimate, random_mask, states


@pytest.mark.cuda
def test_the_kernels_for_ampere_are_right_on_this_gpu(device, run_as):
    run_as("sm_80")
    for length in (3, 4099):
        q, k, v = states(device, length, length + 256, dim=128, batch=2)
        assert_estimate(xattn_estimate(q, k), q, k)
        assert_estimate(estimate_in_stages(q, k, 128, 8, 0.9, 2048), q, k)
        inputs = q, k, v, random_mask(q, k)
        assert_attention(block_sparse_attention(*inputs), *inputs)


@pytest.mark.cuda
def test_no_length_compiles_anything_new(device, forbid_loading):
    xattention_prefill(*states(device, 0, 0, dim=128))
    forbid_loading()
    q, k, v = states(device, 700, 700, dim=128)
    assert_attention(xattention_prefill(q, k, v), q, k, v, xattn_estimate(q, k)[1])


@settings(max_examples=300)
@given(
    heads=st.integers(1, 1000),
    rows=st.integers(1, 2**22),
    columns=st.integers(1, 2**22),
    block_rows=st.sampled_from(contract.BLOCK_ROWS),
    chunk_rows=st.integers(0, 2**30),
)
def test_property_the_workspace_is_bounded(heads, rows, columns, block_rows, chunk_rows):
    columns = min(columns, contract.MAX_LENGTH * block_rows // 64)
    plan = make_plan(heads, rows, columns, block_rows, chunk_rows)
    assert 0 < plan.workspace.nbytes <= 192 * 2**20
    assert plan.rows % TILE_ROWS == 0
    assert plan.rows <= max(chunk_rows, TILE_ROWS)


@given(rows=st.integers(1, 900), columns=st.integers(1, 1500), diagonal=st.integers(-900, 1500))
def test_property_the_grid_counts_the_tiles_with_a_visible_score(rows, columns, diagonal):
    visible = torch.ones(rows + -rows % TILE_ROWS, columns).tril(diagonal)[None]
    tiles = torch.nn.functional.max_pool2d(visible, (TILE_ROWS, TILE_COLUMNS), ceil_mode=True)
    assert Grid.over((0, 3), (0, rows), columns, diagonal).tiles == 3 * tiles.sum()
