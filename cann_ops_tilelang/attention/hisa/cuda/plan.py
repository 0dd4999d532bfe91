"""Cuts a call into chunks of rows whose workspace is bounded, and sizes that workspace."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from cann_ops_tilelang._cuda.workspace import Workspace, bytes_of
from cann_ops_tilelang._sizes import ceil_div, chunks, even_share
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.widening import Widths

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
_WORKSPACE_BYTES = 240 * 2**20


class Schedule(NamedTuple):
    """Choices that change the speed and never the result. None needs a kernel of its own."""

    # The rest of the promised 256 MiB is for the pooled keys.
    chunk_mib: int = 224
    # A group's queries, 8 MiB at most, stay in L2 while every tile reads them.
    group_rows: int = 1024
    piece_rows: int = MAX_PIECE_ROWS


@dataclass(frozen=True)
class Plan:
    chunks: list[tuple[int, int]]
    blocks: int
    pooled_tiles: int  # 0 if no row can drop a block
    scores_tokens: bool  # False if no row can drop a token
    width: int  # of a row's block scores, and then of its token scores
    group_rows: int
    slots: int  # for each group; see `work_queue`
    # The counters, slots, scores and chosen blocks; the pooled keys and their factors; the copies
    # of the keys and their factors; those of a chunk's queries and weights.
    workspace: Workspace


def make_plan(rows: int, keys: int, widths: Widths, settings: Settings, schedule: Schedule) -> Plan:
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
    row_words += bytes_of(*widths.query_copies(1)) // 4
    group_words = 2 * counters + blocks
    budget = schedule.chunk_mib * 2**20 // 4
    budget = max(budget - bytes_of(*widths.key_copies(keys)) // 4, budget // 4)

    # A warp routes 32 rows of one group.
    fitting_rows = max(32, (budget - group_words) // row_words // 32 * 32)
    group_rows = min(schedule.group_rows, fitting_rows, 32 * ceil_div(rows, 32))
    fitting_groups = max(1, min(budget // (group_rows * row_words + group_words), _MAX_GROUPS))
    all_groups = ceil_div(rows, group_rows)
    groups = even_share(all_groups, fitting_groups)
    chunk_rows, slots = groups * group_rows, group_rows * (blocks + pieces_per_row) + blocks

    whole_blocks = keys // settings.block_size
    workspace = Workspace(
        ((2, groups, counters), torch.int32),
        ((groups, slots), torch.int32),
        ((chunk_rows, width), torch.float32),
        ((chunk_rows, settings.block_topk), torch.int32),
        ((whole_blocks, widths.dim), torch.float8_e4m3fn) if pooled_tiles else None,
        ((whole_blocks,), torch.float32) if pooled_tiles else None,
        *widths.key_copies(keys),
        *widths.query_copies(chunk_rows),
        limit=_WORKSPACE_BYTES,
    )
    return Plan(
        chunks=list(chunks(rows, chunk_rows)),
        blocks=blocks,
        pooled_tiles=pooled_tiles,
        scores_tokens=min(keys, settings.candidates) > settings.topk_tokens,
        width=width,
        group_rows=group_rows,
        slots=slots,
        workspace=workspace,
    )
