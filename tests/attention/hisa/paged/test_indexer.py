"""The paged indexer against the oracle: batches of every shape, and integers of any value."""

import random

import pytest
import torch

from tests.attention.hisa.inputs import with_scores
from tests.attention.hisa.paged import oracle
from tests.attention.hisa.paged.engine import (
    BOTH_MODES,
    EVERY_LAYOUT,
    EVERY_SETTING,
    EXACT,
    LAYOUTS,
    ODD,
    ODD_EXACT,
    PAGES_128,
    SMALL,
    Batch,
    Cache,
    cases,
    int32,
    last_rows,
)
from tests.attention.hisa.patterns import PATTERNS, top
from tests.attention.hisa.test_indexer import strided, transposed, unaligned
from tests.backends import fp64
from tests.levels import level, slow_on_cpu

# Few rows for each request, as in decoding, and many, as in a prefill.
BOTH_SCHEDULES = pytest.mark.parametrize("rows", [2, pytest.param(150, marks=pytest.mark.large)])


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


@pytest.mark.slow_on_model
@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("keys", [9001, pytest.param(300_000, marks=pytest.mark.large)])
@pytest.mark.parametrize(
    "setting", [ODD_EXACT, pytest.param(EXACT, marks=pytest.mark.large)], ids=str
)
def test_hard_scores(backend, setting, keys, name):
    check_scores(backend.device, setting, name, keys, (1, 50) if backend.large else (1,))


@pytest.mark.large
@pytest.mark.parametrize("name", ["random", "only_the_samples"])
def test_the_widest_table(backend, name):
    check_scores(backend.device, EXACT, name, 2**24, (1,))


def check_scores(device, setting, name, keys, copies_of_the_rows):
    pages, lengths = -(-keys // setting.page), [keys, keys - 131, 8191]
    scores = PATTERNS[name](pages * setting.page)
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
    cache = Cache("packed", pages, setting.page, setting.dim, device)
    cache.keys[:] = with_scores([], scores[:1], 1, setting.dim).k.view(torch.uint8).to(device)
    cache.scales[table] = scores.view(pages, -1).to(device)
    expected = torch.stack([top(scores, 0, length, setting.topk) for length in lengths])
    if setting.slots:
        expected = oracle.slots_of(expected, table, setting.page).int()

    for copies in copies_of_the_rows:
        batch = Batch(setting, "packed", device, [[0] * len(lengths) * copies])
        asked = with_scores([(0, 0)] * len(batch.q), scores[:0], *setting[:2]).to(device)
        batch.cache, batch.block_table = cache, table[None].int().to(device)
        out = batch.run(
            q=asked.q, weights=asked.weights, context_lens=int32(lengths * copies, device)
        )
        assert torch.equal(out.cpu(), expected.repeat(copies, 1))


@pytest.mark.nan_in_cube
@BOTH_SCHEDULES
@pytest.mark.parametrize("setting", cases([SMALL, ODD_EXACT, ODD, EXACT, PAGES_128]), ids=str)
@pytest.mark.parametrize("name", ["block_table", "cu_seqlens_q", "context_lens", "all"])
def test_garbage_in_any_integer_tensor(backend, setting, name, rows):
    for seed in range((1, 1, 4)[level()] * (3 if backend.large else 1)):
        rng = random.Random(seed)
        lengths = [last_rows(rows, rng.randint(1, 3 * setting.reach)) for _ in range(6)]
        batch = Batch(setting, LAYOUTS[seed % 4], backend.device, lengths, seed=seed)
        limits = {
            "block_table": len(batch.cache.cache),
            "cu_seqlens_q": len(batch.q),
            "context_lens": batch.block_table.shape[1] * setting.page,
        }
        for each in limits if name == "all" else [name]:
            values, limit = getattr(batch, each).view(-1), limits[each]
            odd = [-(2**31), -1, 0, limit, limit + 1, 2**26 + 1, 2**31 - 1]
            spoilt = [
                rng.choice([value] * 4 + [rng.choice(odd), rng.randrange(limit)])
                for value in values.tolist()
            ]
            values.copy_(int32(spoilt, backend.device))
        batch.check(most_rows=24)


@pytest.mark.parametrize("setting", cases([ODD, ODD_EXACT]), ids=str)
def test_a_page_outside_the_cache_ranks_last_and_has_no_slots(backend, setting):
    batch = Batch(setting, "packed", backend.device, [[384], [512]])
    batch.block_table[:, 1] = int32([-1, len(batch.cache.cache)], backend.device)
    slots = [range(page * 128, page * 128 + 128) for page in batch.block_table[0].tolist()]
    short, enough = batch.run().tolist()
    assert short == [*slots[0], *[-1] * 77, *slots[2]]
    assert -1 not in enough


@BOTH_MODES
@pytest.mark.parametrize(
    "edges", [[2, 3, 5], [0, 4, 0], [0, 4, -1], [0, 0, 0], [-9, 3, 99]], ids=str
)
def test_rows_of_no_request_give_nothing(backend, setting, edges):
    batch = Batch(setting, "split", backend.device, [[896] * 3, [896] * 4])
    batch.cu_seqlens_q = int32(edges, backend.device)
    out = batch.run()
    batch.check(out)
    assert (out[:, 0] >= 0).tolist() == [edges[0] <= row < max(edges) for row in range(7)]


@BOTH_MODES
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


@BOTH_MODES
@EVERY_LAYOUT
@pytest.mark.parametrize("pages", [1, 5], ids=["one_page", "expanded"])
def test_strides_that_mean_nothing_and_pages_that_overlap(backend, setting, layout, pages):
    """A size of 1 has any stride. A cache that is only read may repeat its one page."""
    batch = Batch(setting, layout, backend.device, [[7 * setting.page]])
    page = int(batch.block_table[0, 0])
    batch.block_table[:] = page

    def only_that_page(tensor):
        strides = [3 if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
        return tensor[page:].as_strided(
            (pages, *tensor.shape[1:]), (3 * (pages == 1), *strides[1:])
        )

    held = {name: getattr(batch.cache, name) for name in ("cache", "page_means", "k_scale")}
    held = {name: only_that_page(tensor) for name, tensor in held.items() if tensor is not None}
    out = batch.run(**held, block_table=torch.full_like(batch.block_table, pages - 1))
    batch.check(out + setting.slots * (page - pages + 1) * setting.page)


def test_the_exact_mode_ignores_the_means(backend):
    batch = Batch(ODD_EXACT, "packed", backend.device, [[2000]])
    batch.cache.page_means.fill_(0xFF)
    batch.check()
    batch.check(batch.run(page_means=None))


@BOTH_MODES
@pytest.mark.parametrize("layout", [strided, unaligned, transposed])
def test_the_batch_may_have_any_layout_and_nothing_is_modified(backend, setting, layout):
    batch = Batch(setting, "split-tails", backend.device, [[900, 901], [2000]])
    names = "q", "weights", "block_table", "cu_seqlens_q", "context_lens"
    views = {name: layout(getattr(batch, name)) for name in names}
    before = [buffer.clone() for buffer in batch.cache.bytes()]
    batch.check(batch.run(**views))
    assert all(map(torch.equal, batch.cache.bytes(), before))
    for name, view in views.items():
        assert torch.equal(fp64(view), fp64(getattr(batch, name)))


OUTS = {
    "first_rows": lambda rows, topk: ((topk, 1), 0),
    "wider_rows": lambda rows, topk: ((topk + 3, 1), 0),
    "unaligned": lambda rows, topk: ((topk, 1), 1),
    "transposed": lambda rows, topk: ((1, rows), 0),
    "interleaved": lambda rows, topk: ((2, 2 * rows + 1), 5),
}


@BOTH_MODES
@BOTH_SCHEDULES
@pytest.mark.parametrize("name", OUTS)
def test_out_is_written_and_nothing_beside_it(backend, setting, rows, name):
    batch = Batch(setting, "packed", backend.device, [last_rows(rows, 2000), [5], [0]])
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
