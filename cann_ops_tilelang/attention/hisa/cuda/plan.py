"""Divides a call into chunks of rows whose workspace is bounded, and sizes that workspace."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import HOPPER, has_large_sms
from cann_ops_tilelang._cuda.topk.shapes import MAX_UNSPLIT_COLUMNS, split_list_words
from cann_ops_tilelang._cuda.workspace import Overlay, Part, Workspace, bytes_of
from cann_ops_tilelang._sizes import ceil_div, chunks, even_share
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    FIELDS,
    GROUP_ROWS,
    RESCORE_THREADS,
    ROW_LANES,
    SPAN_BITS,
    cta_threads,
    has_decode_kernels,
    list_capacity,
    step_list_words,
    stored_tiles,
)
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    COUNTER_HEADER,
    COUNTER_STRIDE,
    MAX_ITEM_ROWS,
    MAX_SEGMENTS,
    MAX_STRIPE_ROWS,
    SCORE_SPAN,
    SEGMENT_ROWS,
    SPARE_TILES,
    TABLE_LINES,
    TICKET_COUNTERS,
    TILE,
    max_group_rows,
)
from cann_ops_tilelang.attention.hisa.widening import Widths

_MAX_CHUNK_ROWS = SEGMENT_ROWS * MAX_SEGMENTS
# Keeps the total cost of a chunk's row groups within 32 bits.
_MAX_CHUNK_TILES = 2**29
# Every split samples its whole row, so more of them, or shorter ones, would save little.
_MAX_SPLITS, _MIN_SPLIT_COLUMNS = 20, 8192
# With more tiles of means, the query-major scorer has enough work to hide a row group's start.
_MAX_STRIPED_TILES, _STRIPE_TEAMS_PER_SM = 16, 4
# An empty round still costs two launches, so no chunk of many rows is given more than this many.
_MAX_LAUNCHED_ROUNDS = 6
# Longer rows spend so much time in the scorer that the slower selector of `long_rows` hardly shows.
_MAX_SHORT_KEYS = 32_768
# A split of `rescore` has at least two steps.
_MIN_SPLIT_ENTRIES = 512
_MAX_STEP_QUERIES = 2  # of a request, on average
_WORKSPACE_BYTES = 240 * 2**20


class Schedule(NamedTuple):
    """Choices that change the speed and never the result. None needs a kernel of its own."""

    # The rest of the promised 256 MiB is for the blocks' means.
    chunk_mib: int = 224
    # The queries of one work queue, 8 MiB at most, stay in L2 while every block reads them.
    queue_rows: int = 1024
    item_rows: int = MAX_ITEM_ROWS
    # With fewer rows on the same keys, lists are too short to pay for loading their blocks.
    min_listed_rows: int = 256
    # With `candidate_topk`. A sweep of the filter takes as long for one row as for 64 on each SM.
    # It pays in a chunk of so many rows, for those of which a third as many have the same keys.
    min_filtered_rows: int = 3072


class Sizes(NamedTuple):
    """A call's lengths. With pages, `keys` is what the block table holds for one request."""

    rows: int
    keys: int
    offsets: int  # entries that divide the keys into sequences, or the rows into requests
    paged: bool


class Chunk(NamedTuple):
    first_row: int
    rows: int
    rounds: int  # that the host launches, of scoring and selecting tokens. See `row_table.Rounds`.


class QueueShape(NamedTuple):
    """See `score.work_queue.Queues`."""

    queue_rows: int
    item_rows: int
    regions: int


class CandidateShape(NamedTuple):
    """The sizes of the kernels in `candidates`."""

    filter_rows: int  # of a CTA, or 0 if the filter does not run
    capacity: int  # of the stored estimates, in tiles
    rescore_splits: int


class Scratch(NamedTuple):
    """A plan's workspace. The fields of type `Any` are None in a call that does not need them."""

    table: Tensor  # see `row_table`
    boundaries: Tensor  # the sequences' offsets, clamped and made ascending
    split_lists: Tensor  # the shortlists of rows that are split over several CTAs
    counters: Tensor  # of the work queues, or in the exact mode of the split rows or the tickets
    queue_entries: Any
    chosen: Tensor  # the blocks that each row keeps
    scores: Tensor
    means: Any
    mean_scales: Any
    # With `candidate_topk`. Except in a decoding step, the last three lie within `scores`.
    summed_queries: Any
    span_ends: Any
    shortlists: Any
    stored_estimates: Any
    rescored: Any
    # The inputs that the kernels can't take as they are. See `widening`.
    k_copy: Any
    scale_copy: Any
    q_copy: Any
    weights_copy: Any


@dataclass(frozen=True)
class Plan:
    chunks: list[Chunk]
    # These three are explained in `row_table.Rounds`.
    capacity: int
    min_pitch: int
    group_rows: int
    max_short_keys: int  # rows with more are left to `long_rows`
    long_group_rows: int  # 0 if no row can be long
    exact: bool
    drops_blocks: bool  # False if no row can
    drops_tokens: bool
    few_rows: bool  # each has an SM to itself
    fuses_plan: bool  # the first scorer also plans the rows, as in a decoding step
    stripe_rows: int  # 0 if the means are scored query-major
    splits: int  # the CTAs that select from one row
    queues: QueueShape | None  # None if no row can be scored key-major
    min_listed_rows: int  # see `plan_rows.ChunkWindows`
    workspace: Workspace[Scratch]
    candidates: CandidateShape | None = None  # None unless a row may be too long to be exact


def make_plan(
    sizes: Sizes, widths: Widths, settings: Settings, schedule: Schedule, arch: str, sms: int
) -> Plan:
    budget = schedule.chunk_mib * 2**20
    budget = max(budget - bytes_of(*widths.key_copies(sizes.keys)), budget // 4)
    if settings.candidates and (step := _plan_step(sizes, widths, settings, budget, arch, sms)):
        return step
    if settings.candidates and sizes.keys > settings.exact_keys:
        return _plan_candidates(sizes, widths, settings, schedule, budget, arch, sms)
    if settings.block_topk is None:
        return _plan_exact(sizes, widths, settings, budget, arch, sms)
    return _plan_blocks(sizes, widths, settings, schedule, budget, arch, sms)


def _plan_blocks(
    sizes: Sizes,
    widths: Widths,
    settings: Settings,
    schedule: Schedule,
    budget: int,
    arch: str,
    sms: int,
) -> Plan:
    """A row has at most `max_kept_keys` scores, so a chunk is one round."""
    assert settings.block_topk is not None
    blocks = ceil_div(sizes.keys, settings.block_size)
    kept = min(blocks, settings.block_topk)
    drops_blocks = blocks > kept
    drops_tokens = min(sizes.keys, settings.max_kept_keys) > settings.topk_tokens
    # Token scores take the place of block scores, which are dead by then.
    width = SCORE_SPAN * ceil_div(max(kept * settings.block_size, blocks), SCORE_SPAN)
    row_bytes = 4 * (width + settings.block_topk + TABLE_LINES) + bytes_of(*widths.query_copies(1))

    listed = drops_blocks and drops_tokens and sizes.rows >= schedule.min_listed_rows
    lists = _Lists(sizes, blocks, kept, schedule) if listed else None

    def queue_bytes(rows: int) -> int:
        list_bytes = bytes_of(lists.counters(1, rows), lists.entries(1, rows)) if lists else 0
        return rows * row_bytes + list_bytes

    # A warp routes 32 rows of one queue, and no row group crosses a multiple of 32.
    queue_rows = min(schedule.queue_rows, 32 * ceil_div(sizes.rows, 32))
    while queue_rows > 32 and queue_bytes(queue_rows) > budget:
        queue_rows -= 32
    fitting_queues = min(budget // queue_bytes(queue_rows), _MAX_CHUNK_ROWS // queue_rows)
    queues = even_share(ceil_div(sizes.rows, queue_rows), max(fitting_queues, 1))
    chunk_rows = queues * queue_rows

    whole_blocks = sizes.keys // settings.block_size if drops_blocks and not sizes.paged else 0
    return Plan(
        chunks=[Chunk(first, rows, rounds=1) for first, rows in chunks(sizes.rows, chunk_rows)],
        capacity=chunk_rows * width // TILE,
        min_pitch=width // TILE,
        group_rows=max_group_rows(widths.heads, arch),
        max_short_keys=sizes.keys,
        long_group_rows=0,
        exact=False,
        drops_blocks=drops_blocks,
        drops_tokens=drops_tokens,
        few_rows=sizes.rows <= sms,
        fuses_plan=drops_blocks and not lists and _can_fuse_plan(sizes, chunk_rows, arch),
        stripe_rows=_stripe_rows(min(sizes.rows, chunk_rows), whole_blocks, schedule, arch, sms),
        splits=1,
        queues=QueueShape(queue_rows, schedule.item_rows, lists.regions) if lists else None,
        min_listed_rows=schedule.min_listed_rows if lists else 0,
        workspace=_workspace(
            sizes,
            widths,
            chunk_rows,
            split_lists=_split_lists(1, settings, arch),
            counters=lists.counters(queues, queue_rows) if lists else _row_counters(1),
            queue_entries=lists.entries(queues, queue_rows) if lists else None,
            # Two more rows hold the `SPARE_TILES`.
            chosen=((chunk_rows + 2, settings.block_topk), torch.int32),
            scores=((chunk_rows + 2, width), torch.float32),
            pooled_blocks=whole_blocks,
        ),
    )


def _plan_exact(
    sizes: Sizes, widths: Widths, settings: Settings, budget: int, arch: str, sms: int
) -> Plan:
    """Any row may see every key. If that takes many rounds, the host launches the short rows'."""
    tiles, copy_bytes = ceil_div(sizes.keys, TILE), bytes_of(*widths.query_copies(1))
    # Copies of the queries get at most an eighth of the budget.
    copied_rows = max(budget // 8 // max(copy_bytes, 1), 1)
    chunk_rows = even_share(
        sizes.rows, min(_MAX_CHUNK_ROWS, _MAX_CHUNK_TILES // tiles, copied_rows)
    )

    splits = _splits(sizes, sms) if sizes.keys > MAX_UNSPLIT_COLUMNS else 1
    list_count = sizes.rows * splits if splits > 1 else 1
    split_lists = _split_lists(list_count, settings, arch)

    # The scores get the rest, and must hold at least one row group of the longest rows.
    capacity = max((budget - bytes_of(split_lists) - chunk_rows * copy_bytes) // (4 * TILE), tiles)
    max_group = max_group_rows(widths.heads, arch)
    longest = _RoundShape.of(tiles, capacity, max_group)
    capacity = min(capacity, tiles * longest.group_rows * ceil_div(chunk_rows, longest.group_rows))

    launched, max_short_keys = longest, sizes.keys
    # With `candidate_topk`, a call comes here if all its rows are exact. It then has neither
    # `long_rows` nor a `plan_and_score` that goes without estimates.
    divisible = sizes.rows > sms and not settings.candidates
    if divisible and chunk_rows > _MAX_LAUNCHED_ROUNDS * longest.rows:
        # A row's scores begin with its first block, so they may take one tile more than its keys.
        round_rows = max_group * ceil_div(chunk_rows, _MAX_LAUNCHED_ROUNDS * max_group)
        fitting_keys = (capacity // round_rows - 1) * TILE
        max_short_keys = min(
            max(min(fitting_keys, _MAX_SHORT_KEYS), settings.topk_tokens), sizes.keys
        )
        short_tiles = min(ceil_div(max_short_keys, TILE) + 1, tiles)
        launched = _RoundShape.of(short_tiles, capacity, max_group)
    has_long_rows = max_short_keys < sizes.keys
    return Plan(
        chunks=[
            Chunk(first, rows, rounds=ceil_div(rows, launched.rows))
            for first, rows in chunks(sizes.rows, chunk_rows)
        ],
        capacity=capacity,
        min_pitch=1,
        group_rows=launched.group_rows,
        max_short_keys=max_short_keys,
        long_group_rows=longest.group_rows if has_long_rows else 0,
        exact=True,
        drops_blocks=False,
        drops_tokens=sizes.keys > settings.topk_tokens,
        few_rows=sizes.rows <= sms,
        fuses_plan=not (has_long_rows or settings.candidates)
        and _can_fuse_plan(sizes, chunk_rows, arch),
        stripe_rows=0,
        splits=splits,
        queues=None,
        min_listed_rows=0,
        workspace=_workspace(
            sizes,
            widths,
            chunk_rows,
            split_lists=split_lists,
            counters=_row_counters(TICKET_COUNTERS if has_long_rows else list_count),
            chosen=((1, 1), torch.int32),
            scores=((capacity + SPARE_TILES, TILE), torch.float32),
        ),
    )


def _plan_step(
    sizes: Sizes, widths: Widths, settings: Settings, budget: int, arch: str, sms: int
) -> Plan | None:
    """For the kernels of `candidates.decode`, or None if they do not suit the call.

    With more queries for each request, scoring only the shortlists is quicker.
    """
    group_rows, requests = max_group_rows(widths.heads, arch, halved=True), sizes.offsets - 1
    capacity = ceil_div(sizes.keys, TILE) * group_rows * ceil_div(sizes.rows, group_rows)
    scores = (capacity + SPARE_TILES, TILE), torch.float32
    estimates = (stored_tiles(capacity, settings.candidates), TILE), torch.uint16
    splits = _splits(sizes, sms) if sizes.keys > settings.exact_keys else 1
    list_count = sizes.rows * splits if splits > 1 else 1
    split_lists = (list_count, step_list_words(settings.candidates)), torch.int32
    if not (
        has_decode_kernels(settings.candidates, arch)
        and _can_fuse_plan(sizes, sizes.rows, arch)
        and sizes.rows <= max(_MAX_STEP_QUERIES * requests, group_rows)
        and bytes_of(scores, estimates, split_lists, *widths.query_copies(sizes.rows)) <= budget
    ):
        return None
    return Plan(
        chunks=[Chunk(0, sizes.rows, rounds=1)],
        capacity=capacity,
        min_pitch=1,
        group_rows=group_rows,
        max_short_keys=sizes.keys,
        long_group_rows=0,
        exact=True,
        drops_blocks=False,
        drops_tokens=True,
        few_rows=True,
        fuses_plan=True,
        stripe_rows=0,
        splits=splits,
        queues=None,
        min_listed_rows=0,
        workspace=_workspace(
            sizes,
            widths,
            sizes.rows,
            split_lists=split_lists,
            counters=_row_counters(list_count),
            chosen=((1, 1), torch.int32),
            scores=scores,
            stored_estimates=estimates,
        ),
    )


def _plan_candidates(
    sizes: Sizes,
    widths: Widths,
    settings: Settings,
    schedule: Schedule,
    budget: int,
    arch: str,
    sms: int,
) -> Plan:
    """The long rows come first. The others then get the exact mode's rounds, in the same memory."""
    tiles, entries = ceil_div(sizes.keys, TILE), list_capacity(settings.candidates)
    spans = ceil_div(sizes.keys, 2**SPAN_BITS)
    ctas = sms * cta_threads(arch) // RESCORE_THREADS
    rescored = (min(ctas, sizes.rows), len(FIELDS), entries), torch.float32

    # Beside the shortlists lie first the estimates of at least one row, and then what is rescored.
    row_bytes = bytes_of(*widths.query_copies(1)) + widths.dim + 4 * spans
    row_tiles = stored_tiles(tiles, settings.candidates)
    spare = budget - max(2 * TILE * row_tiles, bytes_of(rescored))
    fitting_rows = min(max(spare // (row_bytes + 2 * entries), 1), budget // 4 // row_bytes)
    chunk_rows = even_share(
        sizes.rows, min(_MAX_CHUNK_ROWS, _MAX_CHUNK_TILES // tiles, fitting_rows)
    )
    budget -= chunk_rows * row_bytes
    rescored = (min(ctas, chunk_rows), len(FIELDS), entries), torch.float32
    shortlists = (chunk_rows, entries), torch.uint16
    padded_rows = GROUP_ROWS * ceil_div(chunk_rows, GROUP_ROWS)
    fitting_tiles = (budget - bytes_of(shortlists)) // (2 * TILE) * tiles // row_tiles
    estimate_tiles = max(min(fitting_tiles, padded_rows * tiles), tiles)
    estimates = (stored_tiles(estimate_tiles, settings.candidates), TILE), torch.uint16
    long_bytes = bytes_of(shortlists) + max(bytes_of(estimates), bytes_of(rescored))

    short_tiles = min(ceil_div(settings.exact_keys, TILE) + 1, tiles)
    short_bytes = min(budget, 4 * TILE * short_tiles * padded_rows)
    capacity = max(ceil_div(max(long_bytes, short_bytes), 4 * TILE), short_tiles)
    launched = _RoundShape.of(short_tiles, capacity, max_group_rows(widths.heads, arch))

    filters = chunk_rows >= schedule.min_filtered_rows
    filter_rows = min(ceil_div(chunk_rows, sms), cta_threads(arch) // ROW_LANES)
    splits = max(min(ctas // chunk_rows, entries // _MIN_SPLIT_ENTRIES), 1)
    return Plan(
        chunks=[
            Chunk(first, rows, rounds=ceil_div(rows, launched.rows))
            for first, rows in chunks(sizes.rows, chunk_rows)
        ],
        capacity=capacity,
        min_pitch=1,
        group_rows=launched.group_rows,
        max_short_keys=settings.exact_keys,
        long_group_rows=_RoundShape.of(tiles, estimate_tiles, GROUP_ROWS).group_rows,
        exact=True,
        drops_blocks=False,
        drops_tokens=True,
        few_rows=sizes.rows <= sms,
        fuses_plan=False,
        stripe_rows=0,
        splits=1,
        queues=None,
        min_listed_rows=schedule.min_filtered_rows // 3 if filters else 0,
        candidates=CandidateShape(filter_rows if filters else 0, estimate_tiles, splits),
        workspace=_workspace(
            sizes,
            widths,
            chunk_rows,
            split_lists=_split_lists(1, settings, arch),
            counters=_row_counters(TICKET_COUNTERS + (chunk_rows if splits > 1 else 0)),
            chosen=((1, 1), torch.int32),
            scores=((capacity + SPARE_TILES, TILE), torch.float32),
            summed_queries=((chunk_rows, widths.dim), torch.float8_e4m3fn),
            span_ends=((chunk_rows, spans), torch.int32),
            shortlists=Overlay(shortlists, "scores"),
            stored_estimates=Overlay(estimates, "scores", bytes_of(shortlists)),
            rescored=Overlay(rescored, "scores", bytes_of(shortlists)),
        ),
    )


class _RoundShape(NamedTuple):
    rows: int
    group_rows: int

    @classmethod
    def of(cls, tiles: int, capacity: int, group_rows: int) -> "_RoundShape":
        """For rows of so many `tiles`. Row groups are halved until one fits."""
        while group_rows * tiles > capacity:
            group_rows //= 2
        return cls(capacity // (tiles * group_rows) * group_rows, group_rows)


def _splits(sizes: Sizes, sms: int) -> int:
    return max(min(sizes.keys // _MIN_SPLIT_COLUMNS, sms // sizes.rows, _MAX_SPLITS), 1)


def _can_fuse_plan(sizes: Sizes, chunk_rows: int, arch: str) -> bool:
    return sizes.paged and has_large_sms(arch) and sizes.rows <= min(chunk_rows, SEGMENT_ROWS)


def _stripe_rows(rows: int, means: int, schedule: Schedule, arch: str, sms: int) -> int:
    """The rows of a stripe, chosen so that a chunk's work items make whole waves of the teams."""
    tiles = ceil_div(means, TILE)
    if arch != HOPPER or rows < schedule.min_listed_rows or not 0 < tiles <= _MAX_STRIPED_TILES:
        return 0
    stripes = max(_STRIPE_TEAMS_PER_SM * sms // tiles, 1)
    return ceil_div(even_share(rows, stripes * MAX_STRIPE_ROWS), stripes)


def _split_lists(count: int, settings: Settings, arch: str) -> Part:
    return (count, split_list_words(settings.topk_tokens, arch)), torch.int32


def _row_counters(count: int) -> Part:
    return (1, count * COUNTER_STRIDE), torch.int32


class _Lists(NamedTuple):
    """The memory of the work queues. `score.route` says how lists are numbered and placed."""

    sizes: Sizes
    blocks: int
    kept: int  # blocks of a row
    schedule: Schedule

    @property
    def regions(self) -> int:
        return self.blocks + (0 if self.sizes.paged else self.sizes.offsets)

    def counters(self, queues: int, queue_rows: int) -> Part:
        return (queues, COUNTER_HEADER + self._count(queue_rows) * COUNTER_STRIDE), torch.int32

    def entries(self, queues: int, queue_rows: int) -> Part:
        """Any row may land in any list, and every list may end in a short work item."""
        items = queue_rows * ceil_div(self.kept, self.schedule.item_rows) + self._count(queue_rows)
        return (queues, queue_rows * self.regions + items), torch.int32

    def _count(self, queue_rows: int) -> int:
        """The most lists in one queue."""
        requests = min(self.sizes.offsets, ceil_div(queue_rows, self.schedule.min_listed_rows) + 1)
        return self.regions * (requests if self.sizes.paged else 1)


def _workspace(
    sizes: Sizes,
    widths: Widths,
    chunk_rows: int,
    *,
    split_lists: Part,
    counters: Part,
    chosen: Part,
    scores: Part,
    queue_entries: Part | None = None,
    pooled_blocks: int = 0,
    summed_queries: Part | None = None,
    span_ends: Part | None = None,
    shortlists: Overlay | None = None,
    stored_estimates: Part | Overlay | None = None,
    rescored: Overlay | None = None,
) -> Workspace[Scratch]:
    """A kernel takes no empty tensor, so a part that it is given but does not use has one row."""
    k_copy, scale_copy = widths.key_copies(sizes.keys)
    q_copy, weights_copy = widths.query_copies(chunk_rows)
    return Workspace(
        Scratch,
        limit=_WORKSPACE_BYTES,
        table=((TABLE_LINES, SEGMENT_ROWS * ceil_div(chunk_rows, SEGMENT_ROWS)), torch.int32),
        boundaries=((1 if sizes.paged else max(sizes.offsets, 1),), torch.int32),
        split_lists=split_lists,
        counters=counters,
        queue_entries=queue_entries,
        chosen=chosen,
        scores=scores,
        means=((pooled_blocks, widths.dim), torch.float8_e4m3fn) if pooled_blocks else None,
        mean_scales=((pooled_blocks,), torch.float32) if pooled_blocks else None,
        summed_queries=summed_queries,
        span_ends=span_ends,
        shortlists=shortlists,
        stored_estimates=stored_estimates,
        rescored=rescored,
        k_copy=k_copy,
        scale_copy=scale_copy,
        q_copy=q_copy,
        weights_copy=weights_copy,
    )
