"""What the launchers ask of a GPU or an NPU. A recorder stands in for it, so none is needed."""

import re

import pytest
import torch

from cann_ops_tilelang import hisa_indexer_paged, pool_index_pages, store_index_keys
from cann_ops_tilelang._cuda import ADA, HOPPER, compiler
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.shapes import AFTER_PLAN
from tests.attention.hisa.paged.engine import SMALL, Batch
from tests.attention.hisa.paper_chip import PaperChip
from tests.cuda.recorder import Recorder

OPS = torch.ops.cann_ops_tilelang


@pytest.fixture
def record(monkeypatch):
    return lambda arch: Recorder(monkeypatch, arch).launches


def calls(layout):
    """One of each op, and of each way to call the indexer."""
    given = Batch(SMALL, layout, "cpu", [[900], [1300]]).arguments()
    cache, means, k_scale = (given[name] for name in ("cache", "page_means", "k_scale"))
    k, slots, out = torch.ones(2, 64), torch.tensor([1, 2]), torch.empty(2, 100, dtype=torch.int32)
    return [
        lambda **stated: store_index_keys(k, cache, slots, k_scale=k_scale, **stated),
        lambda **stated: pool_index_pages(cache, means, slots, k_scale=k_scale, **stated),
        lambda **stated: hisa_indexer_paged(**given, **stated),
        lambda **stated: hisa_indexer_paged(**given, out=out, **stated),
        lambda **stated: OPS.hisa_indexer_paged(**given, **stated),
    ]


@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
def test_on_compute_capability_10_a_uint8_cache_must_state_its_scales(record, arch):
    for call in calls("packed"):
        launches = record(arch)
        with pytest.raises(ValueError, match=r"scale_format must be 'fp32' .* vLLM keeps E8M0"):
            call()
        assert not launches
        call(scale_format="fp32")
        assert launches


@pytest.mark.parametrize(
    ("arch", "layout"),
    [(ADA, "packed"), (HOPPER, "packed"), ("sm_120a", "packed"), ("sm_100a", "split")],
)
def test_no_other_cache_must(record, arch, layout):
    for call in calls(layout):
        launches = record(arch)
        call()
        assert launches


def test_there_is_no_other_scale_format():
    for call in calls("packed"):
        with pytest.raises(ValueError, match="scale_format must be 'fp32', got 'ue8m0'"):
            call(scale_format="ue8m0")
    for call in calls("packed")[:3]:
        with pytest.raises(TypeError, match="scale_format must be str or None, got dtype"):
            call(scale_format=torch.float32)


@pytest.mark.parametrize(
    ("block_topk", "kernel"), [(6, "stream_blocks"), (None, "stream_few_rows")]
)
def test_the_row_table_is_read_only_after_its_writer_was_waited_for(record, block_topk, kernel):
    batch = Batch(SMALL._replace(block_topk=block_topk), "packed", "cpu", [[900], [1300]])
    launches = record(HOPPER)
    batch.run()
    writer, reader, *_ = launches
    assert (writer.kernel, reader.kernel) == ("plan_and_score", kernel)
    assert reader.arguments["after"] == AFTER_PLAN
    source = compiler.source(reader.program, HOPPER)
    wait = re.search(rf"if \(after == {AFTER_PLAN}\) {{\s*cudaGridDependencySynchronize", source)
    assert wait.end() < source.index("table[")


def test_a_wide_block_table_adds_one_launch_for_all_the_long_rows(record):
    def kernels(width):
        batch = Batch(SMALL._replace(block_topk=None), "packed", "cpu", [[900] * 300], width=width)
        launches = record(HOPPER)
        batch.run()
        return [launch.kernel for launch in launches]

    assert kernels(16) == ["plan_rows", "score_tokens", "stream_tokens"]
    assert kernels(2**15) == kernels(2**18) == [*kernels(16), "long_rows"]


@pytest.mark.ascend
@pytest.mark.parametrize(
    "settings",
    [Settings(64, None), Settings(64, 128), Settings(128, 256, 8192), Settings(64, None, 1, 8192)],
    ids=str,
)
@pytest.mark.parametrize(
    ("rows", "requests", "keys"),
    [
        (9000, 3, 4096),
        (9000, 1024, 163_840),
        (9000, 9000, 32_768),
        (128, 128, 2**18),
        (128, 128, 2**20),
        (40, 40, 2**24),
        (600, 2, 2**24),
    ],
)
def test_workspace_stays_under_256_mib(monkeypatch, settings, rows, requests, keys):
    chip = PaperChip(monkeypatch)
    chip.paged(rows, requests, keys // settings.block_size, settings, heads=33)
    assert 0 < sum(chip.sizes) < 256 << 20


@pytest.mark.ascend
@pytest.mark.parametrize(("block_topk", "kernels"), [(None, 4), (128, 6)])
def test_lengths_compile_nothing_new(monkeypatch, block_topk, kernels):
    chip = PaperChip(monkeypatch)
    for step in range(10):
        chip.paged(97 * step, 1 + 5 * step, 31 * step**3, Settings(64, block_topk))
        assert len(chip.programs) == kernels
