"""What an engine holds: settings, a cache and a batch. Only `Batch.run` calls the package."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch

from cann_ops_tilelang import hisa_indexer_paged
from tests.attention.hisa.inputs import FP8, integers, sample
from tests.attention.hisa.paged import oracle
from tests.levels import slow_on_cpu, slow_on_model, up_to_level


class Setting(NamedTuple):
    """A GPU compiles for about a minute for each, so the tests share a few."""

    heads: int
    dim: int
    page: int
    block_topk: int | None
    topk: int
    slots: bool = False
    weights: torch.dtype = torch.float32
    candidate_topk: int | None = None

    def __str__(self):
        candidates = f"-{self.candidate_topk}-candidates" if self.candidate_topk else ""
        return "-".join(map(str, self[:5])) + "-slots" * self.slots + candidates

    @property
    def counts(self):
        return {
            "block_topk": self.block_topk,
            "topk_tokens": self.topk,
            "candidate_topk": self.candidate_topk,
        }

    @property
    def flat(self):
        """The same for `hisa_indexer`."""
        return self.counts | {"k_block_size": self.page}

    @property
    def paged(self):
        return self.counts | {"slots": self.slots}

    @property
    def reach(self):
        """A row that sees more keys than this makes every choice that the setting has."""
        return max(self.topk, self.page * (self.block_topk or 2), 4 * (self.candidate_topk or 0))


EXACT, PAGES_128 = Setting(64, 128, 64, None, 2048), Setting(64, 128, 64, 128, 2048)
SMALL = Setting(16, 64, 64, 6, 100)
ODD_EXACT = Setting(7, 32, 128, None, 333, slots=True, weights=torch.bfloat16)
ODD = ODD_EXACT._replace(block_topk=5)
SETTINGS = up_to_level(
    [SMALL, ODD_EXACT],
    [ODD, EXACT, PAGES_128],
    [
        Setting(16, 64, 64, 2, 100),
        Setting(16, 64, 64, None, 1),
        Setting(16, 64, 64, 512, 8192),
        Setting(1, 32, 64, 6, 512, slots=True),
        Setting(32, 128, 128, None, 8192, slots=True),
        Setting(33, 128, 128, 64, 2048, slots=True, weights=torch.float16),
        Setting(64, 64, 64, None, 2048, slots=True),
    ],
)

CANDIDATES = EXACT._replace(candidate_topk=8192)
ODD_CANDIDATES = ODD_EXACT._replace(page=32, candidate_topk=1031)
CANDIDATE_SETTINGS = up_to_level(
    [ODD_CANDIDATES], [CANDIDATES], [EXACT._replace(topk=8192, candidate_topk=16_384)]
)
SMALL_PAGES = Setting(32, 128, 32, 37, 333, slots=True)
ALL_SETTINGS = SETTINGS + CANDIDATE_SETTINGS + up_to_level([], [SMALL_PAGES])


def cases(settings, on_model=(SMALL, ODD_EXACT)):
    def case(setting):
        if setting.page == 32:
            return slow_on_model(setting)
        if setting.candidate_topk:
            return pytest.param(setting, marks=pytest.mark.large)
        if setting.reach > 1000:
            return slow_on_cpu(setting)
        return setting if setting in on_model else slow_on_model(setting)

    return list(map(case, settings))


EVERY_SETTING = pytest.mark.parametrize("setting", cases(ALL_SETTINGS), ids=str)
# The same, for tests that write to the cache, which takes the Ascend model more kernels.
EVERY_SETTING_WRITTEN = pytest.mark.parametrize("setting", cases(ALL_SETTINGS, [SMALL]), ids=str)
BOTH_MODES = pytest.mark.parametrize("setting", [SMALL, ODD_EXACT], ids=str)
EVERY_MODE = pytest.mark.parametrize("setting", cases([SMALL, ODD_EXACT, ODD_CANDIDATES]), ids=str)
EVERY_CANDIDATE_SETTING = pytest.mark.parametrize("setting", cases(CANDIDATE_SETTINGS), ids=str)


# With "tails", pages lie apart with their means between them, and have the optional axes.
LAYOUTS = "packed", "split", "packed-tails", "split-tails"
EVERY_LAYOUT = pytest.mark.parametrize("layout", [*LAYOUTS[:3], slow_on_cpu(LAYOUTS[3])])


class Cache:
    """`cache`, `k_scale` and `page_means` go to the ops. The other views are the tests' own."""

    def __init__(self, layout, pages, page, dim, device, fill=0xFF):
        """0xFF is NaN as a key and as a scale. With `fill=None` the memory stays untouched."""
        self.packed, self.tails = layout.startswith("packed"), layout.endswith("tails")
        self.page, self.dim = page, dim
        self.page_bytes = page * (dim + 4 * self.packed)
        widths = [self.page_bytes + dim + 32] if self.tails else [self.page_bytes, dim + 16]
        self.buffers = [torch.empty(pages, n, dtype=torch.uint8, device=device) for n in widths]
        if layout == "split":
            self.buffers[0] = self.buffers[0].view(FP8)
        if not self.packed:
            self.buffers.append(torch.empty(pages, page + self.tails, device=device))
        if fill is not None:
            for buffer in self.bytes():
                buffer.fill_(fill)

        self.cache, self.page_means, self.k_scale = self.cut(*self.buffers)
        first, key_bytes = self.bytes()[0], page * dim
        self.keys = first[:, :key_bytes].unflatten(1, (page, dim))
        if self.packed:
            self.scales = first[:, key_bytes : self.page_bytes].view(torch.float32)
        else:
            self.scales = self.buffers[-1][:, :page]
        self.means = self.page_means[:, :dim]
        self.factors = self.page_means[:, dim : dim + 4].view(torch.float32)[:, 0]

    def cut(self, first, *others):
        """The ops' three arguments, as views of the buffers."""
        size = self.page_bytes
        cache = first[:, :size].unflatten(1, (self.page, *[1] * self.tails, size // self.page))
        page_means = first[:, size : size + self.dim + 16] if self.tails else others[0]
        if self.packed:
            return cache, page_means, None
        if self.tails:
            return cache.view(FP8), page_means, others[-1][:, : self.page, None, None]
        return cache, page_means, others[-1]

    def bytes(self):
        return [buffer.view(torch.uint8) for buffer in self.buffers]

    def put(self, pages, keys, scales):
        """Whole pages, and their means."""
        contents = keys, scales, *oracle.pool(keys, scales)
        views = self.keys, self.scales, self.means, self.factors
        for view, values in zip(views, contents, strict=True):
            view[pages] = values.to(view.device)


def stock(pages, page, dim, seed=0):
    """Pages of small integers, whose means and scores every back end computes exactly."""
    _, k, k_scale, *_ = integers([], pages * page, page, 1, dim, seed)
    return k.view(torch.uint8).view(pages, page, dim), k_scale.view(pages, page)


class Batch:
    """`lengths[r]` lists what each row of request r sees.

    Requests draw their full pages from a shared stock, so long ones cost little, and scores tie.
    A partial last page is a request's own. Its unused slots, its mean, and page 0 hold NaN.
    """

    def __init__(self, setting, layout, device, lengths, *, width=None, seed=0, first_page=0):
        self.setting, rng, page = setting, random.Random(seed), setting.page
        longest = [max(each, default=0) for each in lengths]
        shared = 300 if device == "cuda" else 30
        count = 1 + shared + len(lengths)
        places = rng.sample(range(first_page + 1, first_page + count), count - 1)
        fill = None if first_page else 0xFF
        self.cache = Cache(layout, first_page + count, page, setting.dim, device, fill)

        keys, scales = stock(count - 1, page, setting.dim, seed)
        tables = [rng.choices(places[:shared], k=length // page) for length in longest]
        for own, (table, length) in enumerate(zip(tables, longest, strict=True), shared):
            if used := length % page:
                keys[own, used:], scales[own, used:] = 0xFF, torch.nan
                table.append(places[own])
        self.cache.put(places, keys, scales)

        width = max(map(len, tables), default=0) if width is None else width
        padded = [table + [-1] * (width - len(table)) for table in tables]
        self.block_table = int32(padded, device).view(len(tables), width)
        self.cu_seqlens_q = int32([0, *itertools.accumulate(map(len, lengths))], device)
        self.context_lens = int32([*itertools.chain(*lengths)], device)
        asked = integers([(0, 0)] * len(self.context_lens), 0, page, *setting[:2], seed)
        self.q, self.weights = asked.q.to(device), asked.weights.to(device, setting.weights)

    def arguments(self):
        names = "q", "weights", "block_table", "cu_seqlens_q", "context_lens"
        own = {name: getattr(self, name) for name in names}
        held = {name: getattr(self.cache, name) for name in ("cache", "page_means", "k_scale")}
        return own | held | self.setting.paged

    def run(self, **changes):
        return hisa_indexer_paged(**self.arguments() | changes)

    def check(self, out=None, most_rows=320):
        out = self.run() if out is None else out
        assert (out.dtype, out.shape) == (torch.int32, (len(self.q), self.setting.topk))
        rows = sample(len(out), most_rows)
        expected = torch.tensor(oracle.picks(self, rows), dtype=torch.int32)
        wrong = (out[rows].cpu() != expected.view(len(rows), self.setting.topk)).any(1)
        assert not [row for row, differs in zip(rows, wrong, strict=True) if differs]


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def last_rows(rows, length):
    """What the last tokens of a request see."""
    return [max(0, length - rows + 1 + row) for row in range(rows)]


# Few rows for each request, as in decoding, and many, as in a prefill.
BOTH_SCHEDULES = pytest.mark.parametrize("rows", [2, pytest.param(150, marks=pytest.mark.large)])
