"""The paged indexer against the oracle, on batches of every shape."""

import random

import pytest
import torch

from tests.attention.hisa.paged.engine import (
    BOTH_SCHEDULES,
    EVERY_LAYOUT,
    EVERY_MODE,
    EVERY_SETTING,
    ODD,
    ODD_CANDIDATES,
    ODD_EXACT,
    PAGES_128,
    SMALL,
    Batch,
    Cache,
    cases,
    int32,
    last_rows,
)
from tests.levels import slow_on_cpu


@EVERY_SETTING
@pytest.mark.parametrize("layout", ["packed", "split-tails"])
def test_prefill_chunks_and_decoding_in_one_batch(backend, setting, layout):
    chunk, long = (700, 30_000) if backend.large else (6, 0)
    long += 2 * setting.reach
    requests = [
        (1, long),
        (chunk, long + 77),
        (0, 0),
        (chunk, chunk),
        (chunk // 3, setting.reach + 1),
    ]
    Batch(setting, layout, backend.device, [last_rows(*each) for each in requests]).check(
        most_rows=60
    )


@EVERY_SETTING
def test_lengths_at_every_edge_and_in_any_order(backend, setting):
    edges = {setting.page, 2 * setting.page, setting.topk, setting.reach}
    edges |= {setting.candidate_topk or setting.page}
    edges |= {8192, 16_384} if backend.large else set()
    lengths = [0, 1, *(edge + step for edge in edges for step in (-1, 0, 1))]
    random.Random(0).shuffle(lengths)
    Batch(setting, "packed", backend.device, [[length] for length in lengths]).check()
    Batch(setting, "packed", backend.device, [lengths * (10 if backend.large else 1)]).check(
        most_rows=60
    )


@pytest.mark.slow_on_model
@BOTH_SCHEDULES
@pytest.mark.parametrize("setting", [SMALL, slow_on_cpu(ODD), slow_on_cpu(PAGES_128)], ids=str)
def test_rows_of_more_than_8192_pages(backend, setting, rows):
    lengths = [last_rows(rows, pages * setting.page + 1) for pages in (8192, 9, 20_001)]
    Batch(setting, "packed-tails", backend.device, lengths[: 3 if backend.large else 2]).check(
        most_rows=6
    )


@EVERY_MODE
@pytest.mark.parametrize(
    "edges", [[2, 3, 5], [0, 4, 0], [0, 4, -1], [0, 0, 0], [-9, 3, 99]], ids=str
)
def test_rows_of_no_request_give_nothing(backend, setting, edges):
    length = setting.reach + 512
    batch = Batch(setting, "split", backend.device, [[length] * 3, [length] * 4])
    batch.cu_seqlens_q = int32(edges, backend.device)
    out = batch.run()
    batch.check(out)
    assert (out[:, 0] >= 0).tolist() == [edges[0] <= row < max(edges) for row in range(7)]


@EVERY_MODE
@EVERY_LAYOUT
def test_nothing_to_read_gives_nothing(backend, setting, layout):
    batch = Batch(setting, layout, backend.device, [[900], [5]])
    empty = Cache(layout, 0, setting.page, setting.dim, backend.device)
    for changes in (
        {"cache": empty.cache, "page_means": empty.page_means, "k_scale": empty.k_scale},
        {"block_table": batch.block_table[:, :0]},
        {"block_table": batch.block_table[:0], "cu_seqlens_q": batch.cu_seqlens_q[:1]},
    ):
        assert batch.run(**changes).tolist() == [[-1] * setting.topk] * 2
    for no_rows in ([], [[], []]):
        Batch(setting, layout, backend.device, no_rows, width=3).check()


@pytest.mark.parametrize("setting", cases([ODD_EXACT, ODD_CANDIDATES]), ids=str)
def test_only_block_topk_reads_the_means(backend, setting):
    batch = Batch(setting, "packed", backend.device, [[5000]])
    batch.cache.page_means.fill_(0xFF)
    batch.check()
    batch.check(batch.run(page_means=None))


@pytest.mark.parametrize("slots", [False, True])
def test_the_exact_mode_on_pages_of_32(slots):
    """On a GPU, the short rows of `ODD_CANDIDATES` take these kernels."""
    setting = ODD_EXACT._replace(page=32, slots=slots)
    Batch(setting, "packed", "cpu", [last_rows(3, 2000), [33], [334]]).check()


OUTS = {
    "first_rows": lambda rows, topk: ((topk, 1), 0),
    "wider_rows": lambda rows, topk: ((topk + 3, 1), 0),
    "unaligned": lambda rows, topk: ((topk, 1), 1),
    "transposed": lambda rows, topk: ((1, rows), 0),
    "interleaved": lambda rows, topk: ((2, 2 * rows + 1), 5),
}


@EVERY_MODE
@BOTH_SCHEDULES
@pytest.mark.parametrize("name", OUTS)
def test_out_is_written_and_nothing_beside_it(backend, setting, rows, name):
    batch = Batch(setting, "packed", backend.device, [last_rows(rows, 5000), [5], [0]])
    shape = rows + 2, setting.topk
    buffer = torch.full((3 * shape[0] * shape[1],), -7, dtype=torch.int32, device=backend.device)
    out = buffer.as_strided(shape, *OUTS[name](*shape))
    assert batch.run(out=out) is out
    batch.check(out)
    assert (buffer != -7).sum() == out.numel()


def test_autocast_and_autograd_change_nothing(backend):
    batch = Batch(SMALL, "split", backend.device, [[900]])
    with torch.autocast(backend.device, torch.bfloat16):
        batch.check(batch.run(weights=batch.weights.clone().requires_grad_()))
