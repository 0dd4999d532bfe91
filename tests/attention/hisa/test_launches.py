"""What the Ascend launcher asks of a chip. A recorder stands in for it, so sizes may be huge."""

import pytest

from cann_ops_tilelang.attention.hisa.ascend import programs
from cann_ops_tilelang.attention.hisa.contract import Settings
from tests.attention.hisa.paper_chip import PaperChip

pytestmark = pytest.mark.ascend

EXACT = Settings(block_topk=None)
CANDIDATES = [Settings(128, None, 1, count) for count in (1, 8192, 16_384)]


@pytest.fixture
def paper_chip(monkeypatch):
    return PaperChip(monkeypatch)


@pytest.mark.parametrize(
    "settings", [Settings(), Settings(32, 1024, 8192), Settings(32, 2, 1), EXACT, *CANDIDATES]
)
@pytest.mark.parametrize(
    ("rows", "keys"), [(4096, 163_840), (9000, 2**21), (300_000, 200), (9000, 5000), (128, 2**18)]
)
@pytest.mark.parametrize(("heads", "dim"), [(64, 128), (33, 32)])
def test_workspace_is_bounded(paper_chip, settings, rows, keys, heads, dim):
    paper_chip.flat(rows, keys, settings, heads, dim)
    assert 0 < sum(paper_chip.sizes) < 256 << 20


@pytest.mark.parametrize(
    ("keys", "settings", "l2_mib", "rows", "width"),
    [
        (8192, Settings(), 128, 2048, 8192),  # the scores take half of L2
        (131_072, Settings(), 128, 2048, 8192),
        (131_072, Settings(), 64, 1024, 8192),
        (2**20, Settings(), 128, 1024, 8192),  # the keys take the other half, so queries count
        (2048, Settings(128, 64, 512), 128, 4096, 2048),  # 8,192 queries would take it too
        (200, Settings(), 128, 8192, 256),
        (2**24, Settings(32, 1024, 8192), 128, 16, 2**19),  # the most blocks there are
        (32_768, EXACT, 128, 512, 32_768),
    ],
)
def test_a_chunks_scores_stay_in_l2(paper_chip, keys, settings, l2_mib, rows, width):
    paper_chip.l2_bytes = l2_bytes = l2_mib << 20
    paper_chip.flat(10_000, keys, settings)
    score_bytes, *_ = paper_chip.sizes
    assert score_bytes == 4 * rows * width
    assert score_bytes + rows * 64 * 132 + min(keys * 132, l2_bytes // 2) <= l2_bytes


@pytest.mark.parametrize(("settings", "kernels"), [(Settings(), 6), (EXACT, 4), (CANDIDATES[1], 8)])
def test_lengths_compile_nothing_new(paper_chip, settings, kernels):
    for step in range(10):
        paper_chip.flat(997 * step, 7919 * step**2, settings)
        assert len(paper_chip.programs) == kernels
    assert paper_chip.programs <= {trace() for trace in programs.every(32).values()}
