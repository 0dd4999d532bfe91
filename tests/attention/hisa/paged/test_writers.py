"""The cache's writers give the oracle's bytes, and touch nothing else."""

import random

import pytest
import torch

from cann_ops_tilelang import pool_index_pages, store_index_keys
from cann_ops_tilelang.attention.hisa.ascend.pool import pool_keys
from cann_ops_tilelang.testing import ascend_model
from tests.attention.hisa.inputs import FP8
from tests.attention.hisa.paged import oracle
from tests.attention.hisa.paged.engine import EVERY_LAYOUT, Cache, stock
from tests.backends import MODEL_CORES
from tests.levels import slow_on_cpu, slow_on_model, up_to_level
from tests.quantize.inputs import special, wide_range
from tests.tensors import strided, transposed, unaligned

EVERY_SIZE = pytest.mark.parametrize(
    "size",
    up_to_level(
        [(64, 64)],
        [slow_on_cpu((64, 128)), slow_on_model((128, 32)), slow_on_model((32, 32))],
        [(64, 32), (128, 64), (128, 128), (32, 128)],
    ),
    ids=str,
)
INDEX_DTYPES = pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)


class Twins:
    """A cache for the ops and one for the oracle. Both start full of keys, with stale means."""

    def __init__(self, layout, size, backend, pages=None):
        device = backend.device
        self.pages = (300 if backend.large else 9) if pages is None else pages
        self.slots, self.dim, self.device = self.pages * size[0], size[1], device
        self.got, self.wanted = (
            Cache(layout, self.pages, *size, at, 0x5A) for at in (device, "cpu")
        )
        for cache in (self.got, self.wanted):
            cache.keys[:], cache.scales[:] = stock(self.pages, *size)

    def store(
        self, k, slots, dtype=torch.int64, *, means=True, power_of_two=True, view=torch.clone
    ):
        page_means = self.got.page_means if means else None
        mapping = view(torch.tensor(slots, dtype=dtype, device=self.device))
        kwargs = {"k_scale": self.got.k_scale, "power_of_two": power_of_two}
        store_index_keys(view(k.to(self.device)), self.got.cache, mapping, page_means, **kwargs)
        written = oracle.store(self.wanted, k, slots, power_of_two)
        self._expect_means(written if means else [])

    def pool(self, pages, dtype=torch.int64, view=torch.clone):
        listed = view(torch.tensor(pages, dtype=dtype, device=self.device))
        pool_index_pages(self.got.cache, self.got.page_means, listed, k_scale=self.got.k_scale)
        self._expect_means([page for page in pages if 0 <= page < self.pages])

    def pool_slots(self, slots, dtype):
        listed, got = torch.tensor(slots, dtype=dtype, device=self.device), self.got
        pool_index_pages(got.cache, got.page_means, listed, k_scale=got.k_scale, slots=True)
        self._expect_means([slot // got.page for slot in slots if 0 <= slot < self.slots])

    def _expect_means(self, pages):
        cache = self.wanted
        cache.put(pages, cache.keys[pages], cache.scales[pages])

    def check(self):
        got = [buffer.cpu() for buffer in self.got.bytes()]
        torch.testing.assert_close(got, self.wanted.bytes(), rtol=0, atol=0)

    def integers(self, rows, seed=0):
        """Keys whose means are exact in any order of summation."""
        rng = torch.Generator().manual_seed(seed)
        return torch.randint(-8, 9, (rows, self.dim), generator=rng).bfloat16()


def outside(count, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    wrapping = [2**32 + 1, 2 - 2**32, 2**38 + 64] if dtype == torch.int64 else []
    return [-1, -2, -64, count, count + 1, low, high, *wrapping]


@EVERY_LAYOUT
@EVERY_SIZE
@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, *map(slow_on_model, [torch.float16, torch.float32])], ids=str
)
def test_keys_and_scales(backend, layout, size, dtype, power_of_two):
    twins = Twins(layout, size, backend)
    k = torch.cat([wide_range(twins.slots // 2, size[1], dtype=dtype), special(size[1], dtype)])
    slots = random.Random(0).sample(range(twins.slots), len(k))
    twins.store(k, slots, means=False, power_of_two=power_of_two)
    twins.check()


MAPPINGS = {
    "one_token": lambda slots, page: [slots - 1],
    "decoding": lambda slots, page: [
        at + at // page * 7 % page for at in range(0, slots, 2 * page)
    ],
    "prefill": lambda slots, page: list(range(page + 37, slots - page - 5)),
    "backwards": lambda slots, page: list(range(3 * page + 2, page - 3, -1)),
    "two_pages_in_turn": lambda slots, page: [at + i for i in range(page) for at in (0, 5 * page)],
    "scattered": lambda slots, page: random.Random(0).sample(range(slots), slots // 2),
}


@EVERY_LAYOUT
@EVERY_SIZE
@pytest.mark.parametrize("name", MAPPINGS)
def test_the_means_of_the_pages_written_never_accumulate(backend, layout, size, name):
    twins = Twins(layout, size, backend)
    slots = MAPPINGS[name](twins.slots, size[0])
    for seed in range(2):
        twins.store(twins.integers(len(slots), seed), slots)
        twins.check()


@EVERY_LAYOUT
@INDEX_DTYPES
def test_slots_outside_the_cache_and_spare_rows_are_skipped(backend, layout, dtype):
    twins = Twins(layout, (64, 64), backend)
    slots = [slot for i, odd in enumerate(outside(twins.slots, dtype)) for slot in (130 + i, odd)]
    for mapping in ([], [-1] * 5, slots):
        twins.store(twins.integers(len(mapping) + 3), mapping, dtype)
        twins.check()


@EVERY_LAYOUT
@EVERY_SIZE
@INDEX_DTYPES
def test_pooling_a_list_with_repeats_and_pages_outside_the_cache(backend, layout, size, dtype):
    twins = Twins(layout, size, backend)
    twins.store(twins.integers(twins.slots), list(range(twins.slots)), means=False)
    twins.pool_slots([size[0] - 1, size[0], size[0] + 1, *outside(twins.slots, dtype), 0], dtype)
    twins.check()
    for pages in ([], [-1], [3, *outside(twins.pages, dtype), 3, *range(twins.pages - 1, 4, -2)]):
        twins.pool(pages, dtype)
        twins.check()


@EVERY_LAYOUT
@pytest.mark.parametrize("pages", [0, 1])
def test_the_smallest_caches(backend, layout, pages):
    twins = Twins(layout, (64, 64), backend, pages)
    twins.store(twins.integers(3), [0, 63, 64])
    twins.pool([0, 1])
    twins.check()


@pytest.mark.parametrize("view", [strided, unaligned, transposed])
def test_keys_and_lists_may_have_any_layout(backend, view):
    twins = Twins("packed", (64, 64), backend)
    twins.store(twins.integers(70), list(range(30, 100)), view=view)
    twins.pool([5, 7], view=view)
    twins.check()


@pytest.mark.parametrize("layout", ["packed-tails", "split"])
def test_byte_offsets_past_32_bits(backend, layout):
    """Only the last pages are ever touched, so on a CPU the rest take no memory."""
    twins, skipped = Twins(layout, (64, 64), backend, pages=2), 2**32 // 64**2
    far = Cache(layout, skipped + 2, 64, 64, backend.device, fill=None)
    for buffer, start in zip(far.bytes(), twins.got.bytes(), strict=True):
        buffer[skipped:] = start
    k, slots = twins.integers(50), range(40, 90)
    mapping = torch.tensor(slots, device=backend.device) + skipped * 64
    store_index_keys(k.to(backend.device), far.cache, mapping, far.page_means, k_scale=far.k_scale)
    twins.store(k, list(slots))
    got = [buffer[skipped:].cpu() for buffer in far.bytes()]
    torch.testing.assert_close(got, twins.wanted.bytes(), rtol=0, atol=0)


def test_a_page_of_zeros_gets_the_least_factor(backend):
    twins = Twins("packed", (64, 64), backend)
    twins.store(torch.zeros(64, 64, dtype=torch.bfloat16), list(range(64)))
    twins.check()
    assert twins.got.factors[0] == torch.tensor(1e-10)


def test_a_slot_named_twice_spoils_no_other(backend):
    twins = Twins("packed", (64, 64), backend)
    twins.store(twins.integers(4), [70, 9, 70, 71], means=False)
    for cache in (twins.got, twins.wanted):
        cache.keys[1, 6], cache.scales[1, 6] = 0, 0
    twins.check()


@pytest.mark.parametrize("seed", up_to_level([0], range(1, 6), range(6, 30)))
def test_property_runs_of_slots_that_overlap_spoil_no_other(backend, seed):
    """With the same key for each naming of a slot, any order gives the same bytes."""
    twins, rng, slots = Twins("packed", (64, 64), backend, pages=9), random.Random(seed), []
    for _ in range(rng.randrange(2, 25)):
        first, step = rng.randrange(-20, twins.slots), rng.choice([1, 1, 1, 0, -1, 2])
        slots += [first + step * i for i in range(rng.choice([1, 2, 9, 64, 100]))]
    twins.store(twins.integers(twins.slots)[torch.tensor(slots) % twins.slots], slots)
    twins.check()


def test_a_slot_beyond_32_bits_does_not_hide_the_slot_of_its_low_word(backend):
    twins = Twins("packed", (64, 64), backend)
    slots = [2**32 + 70, 200 - 2**32, 70, 200]
    twins.store(twins.integers(4), slots)
    twins.pool([2**32 + 5, 5])
    twins.check()


def test_a_list_that_takes_several_launches_on_ascend(backend):
    twins = Twins("packed", (64, 64), backend)
    slots = [-1] * 8100 + list(range(10, 300))
    twins.store(twins.integers(len(slots)), slots)
    twins.pool([-1] * 8191 + [6, 7, 6])
    twins.check()


@EVERY_SIZE
def test_random_means_are_close_and_the_same_from_both_ops(backend, size):
    twins = Twins("split-tails", size, backend)
    k = torch.randn(twins.slots, size[1], generator=torch.Generator().manual_seed(0))
    twins.store(k.bfloat16(), list(range(twins.slots)), power_of_two=False)
    got, wanted = twins.got, twins.wanted
    torch.testing.assert_close(got.factors.cpu(), wanted.factors, rtol=1e-5, atol=0)
    means = [cache.means.cpu().view(FP8).float() for cache in (got, wanted)]
    torch.testing.assert_close(*means, rtol=1 / 8, atol=2**-9)  # one step of E4M3
    assert (means[0] != means[1]).float().mean() < 0.01

    stored = got.page_means.clone()
    got.page_means.fill_(0x5A)
    for part in torch.arange(twins.pages).tensor_split([1, 4]):
        twins.pool(part.tolist())
    assert torch.equal(got.page_means, stored)


@pytest.mark.ascend
@pytest.mark.parametrize("seed", [0, 1], ids="seed-{}".format)
@pytest.mark.parametrize("size", up_to_level([(64, 64)], [], [(128, 32), (64, 128)]), ids=str)
def test_on_ascend_a_pages_mean_is_its_blocks_and_holds_no_nan(size, seed):
    """NaN may fault the cube. The seeds differ in whether conversions saturate."""
    (page, dim), rng = size, torch.Generator().manual_seed(0)
    cache = Cache("packed", 9, page, dim, "cpu")
    cache.keys[:] = torch.randn(cache.keys.shape, generator=rng).to(FP8).view(torch.uint8)
    cache.scales[:] = torch.rand(9, page, generator=rng)
    cache.keys[1, 5, 7], cache.scales[2, 9], cache.scales[3, 9] = 0xFF, -torch.nan, torch.inf
    with ascend_model(seed, cores=MODEL_CORES) as model:
        pool_index_pages(cache.cache, cache.page_means, torch.arange(9))
        pooled, factors = model.empty((9, dim), FP8), model.empty((9,), torch.float32)
        keys = cache.keys.flatten(0, 1).view(FP8), cache.scales.flatten()
        no_offsets = torch.zeros(1, dtype=torch.int32), 0
        model.launch(pool_keys(dim, page, model.vector_cores), pooled, factors, *keys, *no_offsets)
    assert torch.equal(cache.means, pooled.view(torch.uint8))
    assert torch.equal(cache.factors.view(torch.int32), factors.view(torch.int32))
    assert (~factors.isfinite()).nonzero().flatten().tolist() == [1, 2, 3]
    assert not cache.means[1:4].any()


@pytest.mark.slow_on_model
def test_autocast_and_autograd_change_nothing(backend):
    twins = Twins("split", (64, 64), backend)
    k = wide_range(5, 64, dtype=torch.float32).requires_grad_()
    with torch.autocast(backend.device, torch.bfloat16):
        twins.store(k, [3, 4, 5, 6, 7], means=False)
    twins.check()
    assert not twins.got.k_scale.requires_grad
