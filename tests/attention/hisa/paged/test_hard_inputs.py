"""Inputs that have broken other engines' kernels, in every layout."""

import random

import pytest
import torch

from cann_ops_tilelang import pool_index_pages, store_index_keys
from tests.attention.hisa.inputs import FP8
from tests.attention.hisa.paged import oracle
from tests.attention.hisa.paged.engine import (
    EVERY_LAYOUT,
    EVERY_SETTING,
    EVERY_SETTING_WRITTEN,
    EXACT,
    PAGES_128,
    Batch,
    last_rows,
    stock,
)
from tests.levels import slow_on_cpu

pytestmark = EVERY_LAYOUT


@pytest.fixture
def long(setting, backend):
    """Whole pages, and enough for every stage to have work."""
    return max(2 * setting.reach // 128 * 128, 20_480 if backend.large else 0)


@EVERY_SETTING
def test_one_request_of_5_keys(backend, setting, layout):
    for width in (1, 2560):
        Batch(setting, layout, backend.device, [[5]], width=width).check()


@EVERY_SETTING
def test_3_requests_padded_to_4(backend, setting, layout, long):
    batch = Batch(setting, layout, backend.device, [[long + 9], [70], [long // 2], [0]])
    batch.check()
    batch.cu_seqlens_q[-1] = 3  # the padded row now has no request
    batch.check()


@pytest.mark.slow_on_model
@pytest.mark.parametrize("setting", [EXACT, slow_on_cpu(PAGES_128)], ids=str)
@pytest.mark.parametrize("requests", [65, slow_on_cpu(300)])
def test_many_requests_with_64_heads(backend, setting, layout, requests):
    rng = random.Random(requests)
    lengths = [[rng.randint(1, 12_000 if backend.large else 200)] for _ in range(requests)]
    lengths[-1] = [setting.reach + 200]
    Batch(setting, layout, backend.device, lengths).check(most_rows=100)


@EVERY_SETTING
@pytest.mark.parametrize("short_by", [0, 29])
def test_a_context_that_ends_with_the_table(backend, setting, layout, long, short_by):
    length = long + setting.page - short_by
    Batch(setting, layout, backend.device, [[length], [length - 1, length]]).check()


@EVERY_SETTING
def test_1_2_3_and_5_draft_tokens_in_one_batch(backend, setting, layout, long):
    drafts = [(1, long + 70), (2, long + 1), (0, 0), (3, 2), (5, long + 2), (5, setting.reach + 2)]
    Batch(setting, layout, backend.device, [last_rows(*each) for each in drafts]).check()


@EVERY_SETTING
def test_garbage_past_a_requests_length_and_nan_in_unused_slots(backend, setting, layout, long):
    lengths = [[long + 1], last_rows(3, long // 2 + 30), [setting.page], [5]]
    batch = Batch(setting, layout, backend.device, lengths, width=long // setting.page + 9)
    unused, expected = batch.block_table < 0, batch.run()
    batch.check(expected)
    for garbage in (0, 1, len(batch.cache.cache), 2**31 - 1, -(2**31)):
        table = batch.block_table.masked_fill(unused, garbage)
        assert torch.equal(batch.run(block_table=table), expected)


@EVERY_SETTING_WRITTEN
def test_byte_offsets_past_32_bits(backend, setting, layout, long):
    """Only the last pages are ever touched, so on a CPU the rest take no memory."""
    first_page = (2**32 if backend.large else 2**31) // (setting.page * setting.dim)
    lengths = [[long + 9], last_rows(130 if backend.large else 2, long)]
    batch = Batch(setting, layout, backend.device, lengths, first_page=first_page)
    batch.check(most_rows=8)
    rewrite(batch, batch.block_table[0, 1:4].tolist())
    batch.check(most_rows=8)


@EVERY_SETTING_WRITTEN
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
