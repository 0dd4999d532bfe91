"""Cuts a call into chunks of rows whose workspace is bounded, and sizes that workspace."""

import functools
from dataclasses import dataclass

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.contract import Settings

# The coarse stage scores pooled keys in tiles of this many.
POOLED_TILE = 128
# Selection loads a row's scores in spans of up to this many, without looking for their end.
SCORE_SPAN = 512
MAX_PIECE_ROWS = 64
# Atomics on one 32-byte sector take turns, so each of the queue's counters has its own.
COUNTER_STRIDE = 8
# The ticket counter and the piece counter, the busiest, have a cache line each.
COUNTER_HEADER = 64

# Keeps a row's number within a list entry, and a chunk's scores within 32-bit offsets.
_MAX_GROUPS = 16


@dataclass(frozen=True)
class Schedule:
    """Choices that change the speed and never the result. None needs a kernel of its own."""

    # The rest of the promised 256 MiB is for the pooled keys.
    chunk_mib: int = 224
    # A group's queries, 8 MiB at most, stay in L2 while every tile reads them.
    group_rows: int = 1024
    piece_rows: int = MAX_PIECE_ROWS


@dataclass(frozen=True)
class Plan:
    blocks: int
    pooled_tiles: int  # 0 if no row can drop a block
    scores_tokens: bool  # False if no row can drop a token
    width: int  # of a row's block scores, and then of its token scores
    groups: int  # in a chunk
    group_rows: int
    counters: int  # for each group; see `work_queue`
    slots: int

    @property
    def chunk_rows(self) -> int:
        return self.groups * self.group_rows


@functools.lru_cache(maxsize=64)
def make_plan(rows: int, keys: int, settings: Settings, schedule: Schedule) -> Plan:
    blocks = ceil_div(keys, settings.block_size)
    kept = min(blocks, settings.block_topk)
    pooled_tiles = ceil_div(blocks, POOLED_TILE) if blocks > kept else 0
    width = SCORE_SPAN * ceil_div(
        max(kept * settings.block_size, pooled_tiles * POOLED_TILE), SCORE_SPAN
    )
    counters = COUNTER_HEADER + blocks * COUNTER_STRIDE

    # In words. Any row may land in every block's list, and every list may end in a short piece.
    pieces_per_row = ceil_div(max(kept, pooled_tiles), schedule.piece_rows)
    row_words = width + settings.block_topk + blocks + pieces_per_row
    group_words = 2 * counters + blocks
    budget = schedule.chunk_mib * 2**20 // 4

    # A warp routes 32 rows of one group.
    fitting_rows = max(32, (budget - group_words) // row_words // 32 * 32)
    group_rows = min(schedule.group_rows, fitting_rows, 32 * ceil_div(rows, 32))
    fitting_groups = max(1, min(budget // (group_rows * row_words + group_words), _MAX_GROUPS))
    all_groups = ceil_div(rows, group_rows)
    chunks = ceil_div(all_groups, fitting_groups)
    return Plan(
        blocks=blocks,
        pooled_tiles=pooled_tiles,
        scores_tokens=min(keys, settings.candidates) > settings.topk_tokens,
        width=width,
        groups=ceil_div(all_groups, chunks),
        group_rows=group_rows,
        counters=counters,
        slots=group_rows * (blocks + pieces_per_row) + blocks,
    )
