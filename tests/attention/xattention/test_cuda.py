"""The CUDA back end's plan, which needs no GPU, and its kernels for other GPUs."""

import itertools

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
    AttentionForm,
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
@pytest.mark.parametrize(
    ("arch", "dim", "value_dim", "softcap"), [("sm_80", 96, 32, None), ("sm_89", 224, 224, 4)]
)
def test_older_gpus_take_any_head_size(device, arch, dim, value_dim, softcap, run_as):
    run_as(arch)
    q, k, v = states(device, 700, 1001, dim=dim, value_dim=value_dim, contrast=0.4)
    sums, mask = xattn_estimate(q, k, softcap=softcap)
    assert_estimate((sums, mask), q, k, softcap=softcap)
    options = {"softcap": softcap, "sinks": torch.arange(4.0, device=device)}
    assert_attention(xattention_prefill(q, k, v, **options), q, k, v, mask, **options)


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
    assert Grid.over(3, rows, columns, diagonal).tiles == 3 * tiles.sum()
