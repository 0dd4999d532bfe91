"""How XAttention divides its work on a GPU. None is needed."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang.attention.xattention import contract
from cann_ops_tilelang.attention.xattention.cuda.plan import (
    TILE_COLUMNS,
    TILE_ROWS,
    AttentionForm,
    Grid,
    make_plan,
)


@pytest.mark.parametrize(
    ("arch", "kib"), [("sm_80", 163), ("sm_89", 99), ("sm_90a", 226), ("sm_120a", 99)]
)
def test_every_form_of_the_attention_fits_in_shared_memory(arch, kib):
    widths = itertools.combinations_with_replacement(contract.HEAD_DIMS, 2)
    for (value_dim, dim), size in itertools.product(widths, contract.BLOCK_SIZES):
        form = AttentionForm("bfloat16", dim, value_dim, size, False)
        keys = form.tile_keys(arch)
        assert 2 * (size * dim + form.stages(arch) * keys * (dim + value_dim)) <= kib * 1024
        assert keys == size if dim <= 128 else size % keys == 0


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
    assert Grid.over(3, rows, columns, diagonal).tiles == 3 * tiles.sum()
