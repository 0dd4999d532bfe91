"""The CUDA back end's builds and plan, which need no GPU, and its kernels for other GPUs."""

import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import _cuda, block_sparse_attention, xattn_estimate
from cann_ops_tilelang.attention.xattention import contract
from cann_ops_tilelang.attention.xattention.agreement import estimate_in_stages
from cann_ops_tilelang.attention.xattention.cuda import launcher
from cann_ops_tilelang.attention.xattention.cuda.plan import (
    TILE_COLUMNS,
    TILE_ROWS,
    Grid,
    make_plan,
)
from tests.attention.xattention.oracle import assert_attention, assert_estimate, random_mask, states
from tests.levels import up_to_level

HOPPER, AMPERE, OTHERS = "sm_90a", "sm_80", ("sm_89", "sm_100a", "sm_120a")
DEFAULT = "bfloat16", 128, 128, 8
GEMMS = "block_masses", "attention"
SMALL = "block_sums", "choose_blocks", "partial_stats", "merge_stats", "normalise"
BUILDS = up_to_level(
    [(HOPPER, stage) for stage in GEMMS],
    [(HOPPER, stage) for stage in ("scores", *SMALL)] + [(AMPERE, stage) for stage in GEMMS],
    [(arch, stage) for arch in OTHERS for stage in GEMMS],
)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(("arch", "stage"), BUILDS)
def test_kernels_compile(arch, stage):
    assert callable(_cuda.build({stage: launcher.programs(*DEFAULT, arch)[stage]}, arch)[stage])


@pytest.mark.cuda
def test_the_kernels_for_ampere_are_right_on_this_gpu(device, monkeypatch):
    code = "sm_{}{}".format(*torch.cuda.get_device_capability())
    monkeypatch.setattr(launcher, "_gpu", lambda device: (AMPERE, 20))
    monkeypatch.setattr(
        _cuda, "_target", lambda arch: {"kind": "cuda", "arch": arch, "code": [code]}
    )
    for length in (3, 4099):
        q, k, v = states(device, length, length + 256, dim=128, batch=2)
        assert_estimate(xattn_estimate(q, k), q, k)
        assert_estimate(estimate_in_stages(q, k, 128, 8, 0.9, 2048), q, k)
        inputs = q, k, v, random_mask(q, k)
        assert_attention(block_sparse_attention(*inputs), *inputs)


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
    words = plan.heads * plan.rows * plan.column_tiles * (TILE_COLUMNS // block_rows + 2)
    assert 0 < 4 * words <= 192 * 2**20
    assert plan.rows % TILE_ROWS == 0
    assert plan.rows <= max(chunk_rows, TILE_ROWS)


@given(rows=st.integers(1, 900), columns=st.integers(1, 1500), diagonal=st.integers(-900, 1500))
def test_property_the_grid_counts_the_tiles_with_a_visible_score(rows, columns, diagonal):
    visible = torch.ones(rows + -rows % TILE_ROWS, columns).tril(diagonal)[None]
    tiles = torch.nn.functional.max_pool2d(visible, (TILE_ROWS, TILE_COLUMNS), ceil_mode=True)
    assert Grid.over(range(3), range(rows), columns, diagonal).tiles == 3 * tiles.sum()
