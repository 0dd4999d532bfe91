"""The plans of a call with `candidate_topk`."""

import torch

from cann_ops_tilelang._cuda.workspace import Overlay, bytes_of
from cann_ops_tilelang._sizes import ceil_div, chunks, even_share
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    CONTAINER_BITS,
    FIELDS,
    GROUP_ROWS,
    RESCORE_THREADS,
    ROW_LANES,
    cta_threads,
    has_decode_kernels,
    list_capacity,
    step_list_words,
    stored_tiles,
)
from cann_ops_tilelang.attention.hisa.cuda.plan import CandidateShape, Chunk, Plan, Schedule, Sizes
from cann_ops_tilelang.attention.hisa.cuda.planners.common import (
    RoundShape,
    can_fuse_plan,
    make_workspace,
    max_chunk_rows,
    row_counters,
    split_count,
    split_lists_part,
)
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    SPARE_TILES,
    TICKET_COUNTERS,
    TILE,
    max_group_rows,
)
from cann_ops_tilelang.attention.hisa.widening import Widths

# A split of `rescore` has at least two steps.
_MIN_SPLIT_ENTRIES = 512
# With more queries for each request, on average, scoring only the shortlists is quicker.
_MAX_STEP_QUERIES = 2
# A step's rounds follow the width of the block table, and an empty one still costs two launches.
_MAX_STEP_ROUNDS = 4


def plan_step(
    sizes: Sizes, widths: Widths, settings: Settings, budget: int, arch: str, sms: int
) -> Plan | None:
    """For the kernels of `candidates.decode`, or None if they do not suit the call."""
    candidates, tiles = settings.candidates, ceil_div(sizes.keys, TILE)
    group_rows, requests = max_group_rows(widths.heads, arch, halved=True), sizes.offsets - 1
    if not (
        has_decode_kernels(candidates, arch)
        and can_fuse_plan(sizes, sizes.rows, arch)
        and sizes.rows <= max(_MAX_STEP_QUERIES * requests, group_rows)
    ):
        return None

    splits = split_count(sizes, sms) if sizes.keys > settings.exact_keys else 1
    list_count = sizes.rows * splits if splits > 1 else 1
    split_lists = (list_count, step_list_words(candidates)), torch.int32
    budget -= bytes_of(split_lists, *widths.query_copies(sizes.rows))
    group_bytes = group_rows * TILE * (4 * tiles + 2 * stored_tiles(tiles, candidates))
    groups = ceil_div(sizes.rows, group_rows)
    if groups > _MAX_STEP_ROUNDS * (budget // group_bytes):
        return None
    round_groups = min(budget // group_bytes, groups)
    capacity = round_groups * group_rows * tiles
    return Plan(
        chunks=[Chunk(0, sizes.rows, rounds=ceil_div(groups, round_groups))],
        capacity=capacity,
        group_rows=group_rows,
        max_short_keys=sizes.keys,
        drops_tokens=True,
        few_rows=sizes.rows <= sms,
        fuses_plan=True,
        splits=splits,
        estimating_step=True,
        workspace=make_workspace(
            sizes,
            widths,
            sizes.rows,
            split_lists=split_lists,
            counters=row_counters(list_count),
            scores=((capacity + SPARE_TILES, TILE), torch.float32),
            stored_estimates=((stored_tiles(capacity, candidates), TILE), torch.uint16),
        ),
    )


def plan_candidates(
    sizes: Sizes,
    widths: Widths,
    settings: Settings,
    schedule: Schedule,
    budget: int,
    arch: str,
    sms: int,
) -> Plan:
    """The long rows come first. The others then get the exact mode's rounds, in the same memory."""
    budget += budget // 16  # which HISA leaves for its means
    tiles, entries = ceil_div(sizes.keys, TILE), list_capacity(settings.candidates)
    containers = ceil_div(sizes.keys, 2**CONTAINER_BITS)
    ctas = sms * cta_threads(arch) // RESCORE_THREADS
    rescored_bytes = min(ctas, sizes.rows) * len(FIELDS) * entries * 4

    # Beside the shortlists lie first the estimates of at least one row, and then what is rescored.
    row_bytes = bytes_of(*widths.query_copies(1)) + widths.dim + 4 * containers
    row_tiles = stored_tiles(tiles, settings.candidates)
    spare = budget - max(2 * TILE * row_tiles, rescored_bytes)
    fitting_rows = min(max(spare // (row_bytes + 2 * entries), 1), budget // 4 // row_bytes)
    chunk_rows = even_share(sizes.rows, min(max_chunk_rows(tiles), fitting_rows))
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
    launched = RoundShape.of(short_tiles, capacity, max_group_rows(widths.heads, arch))

    filters = chunk_rows >= schedule.min_filtered_rows
    filter_rows = min(ceil_div(chunk_rows, sms), cta_threads(arch) // ROW_LANES)
    splits = max(min(ctas // chunk_rows, entries // _MIN_SPLIT_ENTRIES), 1)
    return Plan(
        chunks=[
            Chunk(first, rows, rounds=ceil_div(rows, launched.rows))
            for first, rows in chunks(sizes.rows, chunk_rows)
        ],
        capacity=capacity,
        group_rows=launched.group_rows,
        max_short_keys=settings.exact_keys,
        long_group_rows=RoundShape.of(tiles, estimate_tiles, GROUP_ROWS).group_rows,
        drops_tokens=True,
        few_rows=sizes.rows <= sms,
        min_listed_rows=schedule.min_filtered_rows * 2 // 3 if filters else 0,
        candidates=CandidateShape(filter_rows if filters else 0, estimate_tiles, splits),
        workspace=make_workspace(
            sizes,
            widths,
            chunk_rows,
            split_lists=split_lists_part(1, settings, arch),
            counters=row_counters(TICKET_COUNTERS + (chunk_rows if splits > 1 else 0)),
            scores=((capacity + SPARE_TILES, TILE), torch.float32),
            summed_queries=((chunk_rows, widths.dim), torch.float8_e4m3fn),
            container_ends=((chunk_rows, containers), torch.int32),
            shortlists=Overlay(shortlists, "scores"),
            stored_estimates=Overlay(estimates, "scores", bytes_of(shortlists)),
            rescored=Overlay(rescored, "scores", bytes_of(shortlists)),
        ),
    )
