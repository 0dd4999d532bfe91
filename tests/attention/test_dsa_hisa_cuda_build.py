"""What can be checked of the CUDA back end without a GPU."""

import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import _cuda
from cann_ops_tilelang.attention.hisa.contract import BLOCK_SIZES, Settings
from cann_ops_tilelang.attention.hisa.cuda.launcher import programs
from cann_ops_tilelang.attention.hisa.cuda.plan import POOLED_TILE, Schedule, make_plan
from tests.levels import up_to_level

HOPPER, ADA, BLACKWELL, BLACKWELL_RTX = "sm_90a", "sm_89", "sm_100a", "sm_120a"
DEFAULT, ODD, WIDE = (64, 128, Settings()), (16, 64, Settings(32, 37, 333)), (32, 64, Settings(256))
STAGES = list(programs(*DEFAULT, HOPPER))

# The scorer is the kernel whose source differs most between architectures.
BUILDS = up_to_level(
    [(HOPPER, DEFAULT, stage) for stage in STAGES],
    [
        (HOPPER, ODD, "score_tokens"),
        (ADA, DEFAULT, "score_tokens"),
        (ADA, DEFAULT, "pool_keys"),
        (BLACKWELL, DEFAULT, "score_tokens"),
    ],
    [(arch, DEFAULT, stage) for arch in (ADA, BLACKWELL, BLACKWELL_RTX) for stage in STAGES]
    + [(arch, shape, "score_tokens") for arch in (ADA, BLACKWELL) for shape in (ODD, WIDE)],
)


def build_id(build):
    arch, (heads, dim, setting), stage = build
    return f"{arch}-{heads}-{dim}-{setting.block_size}-{stage}"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("build", dict.fromkeys(BUILDS), ids=build_id)
def test_kernels_compile(build):
    arch, shape, stage = build
    assert callable(_cuda.build({stage: programs(*shape, arch)[stage]}, arch)[stage])


@pytest.mark.parametrize(("arch", "instruction"), [(HOPPER, "wgmma_rs"), (ADA, "mma_sync")])
def test_scores_come_from_fp8_tensor_cores(arch, instruction):
    source = _cuda.source(programs(*DEFAULT, arch)["score_tokens"], arch)
    assert f"{instruction}<tl::DataType::kFloat8_e4m3, tl::DataType::kFloat8_e4m3," in source


@pytest.mark.parametrize(
    ("capability", "arch"), [((8, 9), ADA), ((9, 0), HOPPER), ((12, 0), BLACKWELL_RTX)]
)
def test_the_architecture_follows_the_gpu(monkeypatch, capability, arch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert _cuda.fp8_architecture(torch.device("cuda")) == arch


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    with pytest.raises(RuntimeError, match=r"needs .* FP8 tensor cores .* got A100 \(8\.0\)"):
        _cuda.fp8_architecture(torch.device("cuda"))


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
    plan = make_plan(rows, keys, Settings(block_size, block_topk, 1), schedule)
    words = plan.chunk_rows * (plan.width + block_topk)
    words += plan.groups * (2 * plan.counters + plan.slots)
    assert 4 * words + plan.blocks * (128 + 4) < 240 * 2**20

    kept = min(plan.blocks, block_topk)
    assert plan.width >= max(kept * block_size, plan.pooled_tiles * POOLED_TILE)
    for tiles, tiles_per_row in ((plan.blocks, kept), (plan.pooled_tiles, plan.pooled_tiles)):
        pieces = plan.group_rows * tiles_per_row // schedule.piece_rows + tiles
        assert plan.slots >= tiles * plan.group_rows + pieces
