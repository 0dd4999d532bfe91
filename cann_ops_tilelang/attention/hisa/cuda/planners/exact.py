"""The plan of a call that scores every visible key."""

import torch

from cann_ops_tilelang._cuda.topk.shapes import MAX_UNSPLIT_COLUMNS
from cann_ops_tilelang._cuda.workspace import bytes_of
from cann_ops_tilelang._sizes import ceil_div, chunks, even_share
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.plan import Chunk, Plan, Sizes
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

# An empty round still costs two launches, so no chunk of many rows is given more than this many.
_MAX_LAUNCHED_ROUNDS = 6
# Longer rows spend so much time in the scorer that the slower selector of `long_rows` hardly shows.
_MAX_SHORT_KEYS = 32_768


def plan_exact(
    sizes: Sizes, widths: Widths, settings: Settings, budget: int, arch: str, sms: int
) -> Plan:
    """Any row may see every key. If that takes many rounds, the host launches the short rows'."""
    tiles, copy_bytes = ceil_div(sizes.keys, TILE), bytes_of(*widths.query_copies(1))
    # Copies of the queries get at most an eighth of the budget.
    copied_rows = max(budget // 8 // max(copy_bytes, 1), 1)
    chunk_rows = even_share(sizes.rows, min(max_chunk_rows(tiles), copied_rows))

    splits = split_count(sizes, sms) if sizes.keys > MAX_UNSPLIT_COLUMNS else 1
    list_count = sizes.rows * splits if splits > 1 else 1
    split_lists = split_lists_part(list_count, settings, arch)

    # The scores get the rest, and must hold at least one row group of the longest rows.
    capacity = max((budget - bytes_of(split_lists) - chunk_rows * copy_bytes) // (4 * TILE), tiles)
    max_group = max_group_rows(widths.heads, arch)
    longest = RoundShape.of(tiles, capacity, max_group)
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
        launched = RoundShape.of(short_tiles, capacity, max_group)
    has_long_rows = max_short_keys < sizes.keys
    fuses_plan = can_fuse_plan(sizes, chunk_rows, arch) and not settings.candidates
    return Plan(
        chunks=[
            Chunk(first, rows, rounds=ceil_div(rows, launched.rows))
            for first, rows in chunks(sizes.rows, chunk_rows)
        ],
        capacity=capacity,
        group_rows=launched.group_rows,
        max_short_keys=max_short_keys,
        long_group_rows=longest.group_rows if has_long_rows else 0,
        drops_tokens=sizes.keys > settings.topk_tokens,
        few_rows=sizes.rows <= sms,
        fuses_plan=fuses_plan and not has_long_rows,
        splits=splits,
        workspace=make_workspace(
            sizes,
            widths,
            chunk_rows,
            split_lists=split_lists,
            counters=row_counters(TICKET_COUNTERS if has_long_rows else list_count),
            scores=((capacity + SPARE_TILES, TILE), torch.float32),
        ),
    )
