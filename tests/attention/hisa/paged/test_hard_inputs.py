"""Inputs that have broken other engines' kernels, then hard scores, garbage and odd layouts."""

import random

import pytest
import torch

from cann_ops_tilelang import pool_index_pages, store_index_keys
from tests.attention.hisa.inputs import FP8, with_scores
from tests.attention.hisa.paged import oracle
from tests.attention.hisa.paged.engine import (
    BOTH_SCHEDULES,
    CANDIDATES,
    EVERY_LAYOUT,
    EVERY_MODE,
    EVERY_SETTING,
    EVERY_SETTING_WRITTEN,
    EXACT,
    LAYOUTS,
    ODD,
    ODD_CANDIDATES,
    ODD_EXACT,
    PAGES_128,
    SMALL,
    SMALL_PAGES,
    Batch,
    Cache,
    cases,
    int32,
    last_rows,
    stock,
)
from tests.attention.hisa.patterns import PATTERNS, top
from tests.backends import fp64
from tests.levels import level, slow_on_cpu
from tests.tensors import strided, transposed, unaligned


@pytest.fixture
def long(setting, backend):
    """Whole pages, and enough for every stage to have work."""
    return max(2 * setting.reach // 128 * 128, 20_480 if backend.large else 0)


@EVERY_SETTING
@EVERY_LAYOUT
def test_one_request_of_5_keys(backend, setting, layout):
    for width in (1, 2560):
        Batch(setting, layout, backend.device, [[5]], width=width).check()


@EVERY_SETTING
@EVERY_LAYOUT
def test_3_requests_padded_to_4(backend, setting, layout, long):
    batch = Batch(setting, layout, backend.device, [[long + 9], [70], [long // 2], [0]])
    batch.check()
    batch.cu_seqlens_q[-1] = 3  # the padded row now has no request
    batch.check()


@pytest.mark.slow_on_model
@pytest.mark.parametrize("setting", [EXACT, *cases([PAGES_128, CANDIDATES])], ids=str)
@pytest.mark.parametrize("requests", [65, slow_on_cpu(300)])
@EVERY_LAYOUT
def test_many_requests_with_64_heads(backend, setting, layout, requests):
    rng = random.Random(requests)
    lengths = [[rng.randint(1, 12_000 if backend.large else 200)] for _ in range(requests)]
    lengths[-1] = [setting.reach + 200]
    Batch(setting, layout, backend.device, lengths).check(most_rows=100)


@EVERY_SETTING
@pytest.mark.parametrize("short_by", [0, 29])
@EVERY_LAYOUT
def test_a_context_that_ends_with_the_table(backend, setting, layout, long, short_by):
    length = long + setting.page - short_by
    Batch(setting, layout, backend.device, [[length], [length - 1, length]]).check()


@EVERY_SETTING
@EVERY_LAYOUT
def test_1_2_3_and_5_draft_tokens_in_one_batch(backend, setting, layout, long):
    drafts = [(1, long + 70), (2, long + 1), (0, 0), (3, 2), (5, long + 2), (5, setting.reach + 2)]
    Batch(setting, layout, backend.device, [last_rows(*each) for each in drafts]).check()


@EVERY_SETTING
@EVERY_LAYOUT
def test_garbage_past_a_requests_length_and_nan_in_unused_slots(backend, setting, layout, long):
    lengths = [[long + 1], last_rows(3, long // 2 + 30), [setting.page], [5]]
    batch = Batch(setting, layout, backend.device, lengths, width=long // setting.page + 9)
    unused, expected = batch.block_table < 0, batch.run()
    batch.check(expected)
    for garbage in (0, 1, len(batch.cache.cache), 2**31 - 1, -(2**31)):
        table = batch.block_table.masked_fill(unused, garbage)
        assert torch.equal(batch.run(block_table=table), expected)


@EVERY_SETTING_WRITTEN
@EVERY_LAYOUT
def test_byte_offsets_past_32_bits(backend, setting, layout, long):
    """Only the last pages are ever touched, so on a CPU the rest take no memory."""
    first_page = (2**32 if backend.large else 2**31) // (setting.page * setting.dim)
    lengths = [[long + 9], last_rows(130 if backend.large else 2, long)]
    batch = Batch(setting, layout, backend.device, lengths, first_page=first_page)
    batch.check(most_rows=8)
    rewrite(batch, batch.block_table[0, 1:4].tolist())
    batch.check(most_rows=8)


@EVERY_SETTING_WRITTEN
@EVERY_LAYOUT
def test_a_shared_prefix_and_pages_that_are_used_again(backend, setting, layout, long):
    batch = Batch(setting, layout, backend.device, [[long + 9], [long + 40]])
    prefix = long // setting.page // 2
    batch.block_table[1, :prefix] = batch.block_table[0, :prefix]
    batch.check()
    rewrite(batch, batch.block_table[:, :-1].unique().tolist())
    batch.check()


def rewrite(batch, pages):
    """New keys in those pages: in half by the package's writer, in the rest by an engine's own."""
    cache, device = batch.cache, batch.q.device
    keys, scales = stock(len(pages), cache.page, cache.dim, seed=99)
    k = (keys.view(FP8).float() * scales[..., None]).to(device, torch.bfloat16)
    ours, theirs = (torch.tensor(pages[i::2], device=device) for i in (0, 1))

    slots = (ours[:, None] * cache.page + torch.arange(cache.page, device=device)).flatten()
    store_index_keys(
        k[::2].flatten(0, 1), cache.cache, slots, cache.page_means, k_scale=cache.k_scale
    )
    cache.keys[theirs], cache.scales[theirs] = keys[1::2].to(device), scales[1::2].to(device)
    pool_index_pages(cache.cache, cache.page_means, theirs, k_scale=cache.k_scale)

    assert torch.equal(
        cache.keys[pages].view(FP8).float() * cache.scales[pages][..., None], k.float()
    )
    means = cache.means[pages].cpu(), cache.factors[pages].cpu()
    torch.testing.assert_close(means, oracle.pool(keys, scales), rtol=0, atol=0)


@EVERY_SETTING
@EVERY_LAYOUT
def test_most_scores_are_exactly_zero(backend, setting, layout, long):
    batch = Batch(setting, layout, backend.device, [[long + 9], last_rows(2, long)])
    pages = batch.block_table[:, :-1].unique().tolist()
    keys, scales = batch.cache.keys[pages], batch.cache.scales[pages]
    keys[::2], keys[:, 1:] = 0, 0
    batch.cache.put(pages, keys, scales)
    first = batch.run()
    batch.check(first)
    for _ in range(25 if backend.large else 1):
        assert torch.equal(batch.run(), first)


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
@pytest.mark.parametrize(
    "setting",
    cases([SMALL, ODD_EXACT, ODD, EXACT, PAGES_128, SMALL_PAGES, ODD_CANDIDATES, CANDIDATES]),
    ids=str,
)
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


@EVERY_MODE
@EVERY_LAYOUT
@pytest.mark.parametrize("pages", [1, 5], ids=["one_page", "expanded"])
def test_strides_that_mean_nothing_and_pages_that_overlap(backend, setting, layout, pages):
    """A size of 1 has any stride. A cache that is only read may repeat its one page."""
    batch = Batch(setting, layout, backend.device, [[setting.reach + 4 * setting.page]])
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


@EVERY_MODE
@pytest.mark.parametrize("layout", [strided, unaligned, transposed])
def test_the_batch_may_have_any_layout_and_nothing_is_modified(backend, setting, layout):
    batch = Batch(setting, "split-tails", backend.device, [[900, 901], [5000]])
    names = "q", "weights", "block_table", "cu_seqlens_q", "context_lens"
    views = {name: layout(getattr(batch, name)) for name in names}
    before = [buffer.clone() for buffer in batch.cache.bytes()]
    batch.check(batch.run(**views))
    assert all(map(torch.equal, batch.cache.bytes(), before))
    for name, view in views.items():
        assert torch.equal(fp64(view), fp64(getattr(batch, name)))
