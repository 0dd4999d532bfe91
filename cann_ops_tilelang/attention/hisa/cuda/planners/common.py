"""What the plans of all modes have in common."""

from typing import NamedTuple

import torch

from cann_ops_tilelang._cuda import has_large_sms
from cann_ops_tilelang._cuda.topk.shapes import split_list_words
from cann_ops_tilelang._cuda.workspace import Overlay, Part, Workspace
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.plan import Scratch, Sizes
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    COUNTER_STRIDE,
    MAX_SEGMENTS,
    SEGMENT_ROWS,
    TABLE_LINES,
)
from cann_ops_tilelang.attention.hisa.widening import Widths

MAX_CHUNK_ROWS = SEGMENT_ROWS * MAX_SEGMENTS
# Keeps the total cost of a chunk's row groups within 32 bits.
_MAX_CHUNK_TILES = 2**29
# Every split samples its whole row, so more of them, or shorter ones, would save little.
_MAX_SPLITS, _MIN_SPLIT_COLUMNS = 20, 8192
_WORKSPACE_BYTES = 240 * 2**20


class RoundShape(NamedTuple):
    rows: int
    group_rows: int

    @classmethod
    def of(cls, tiles: int, capacity: int, group_rows: int) -> "RoundShape":
        """For rows of so many `tiles`. Row groups are halved until one fits."""
        while group_rows * tiles > capacity:
            group_rows //= 2
        return cls(capacity // (tiles * group_rows) * group_rows, group_rows)


def split_count(sizes: Sizes, sms: int) -> int:
    return max(min(sizes.keys // _MIN_SPLIT_COLUMNS, sms // sizes.rows, _MAX_SPLITS), 1)


def can_fuse_plan(sizes: Sizes, chunk_rows: int, arch: str) -> bool:
    return sizes.paged and has_large_sms(arch) and sizes.rows <= min(chunk_rows, SEGMENT_ROWS)


def max_chunk_rows(tiles: int) -> int:
    """For rows of so many tiles of keys."""
    return min(MAX_CHUNK_ROWS, _MAX_CHUNK_TILES // tiles)


def split_lists_part(count: int, settings: Settings, arch: str) -> Part:
    return (count, split_list_words(settings.topk_tokens, arch)), torch.int32


def row_counters(count: int) -> Part:
    return (1, count * COUNTER_STRIDE), torch.int32


def make_workspace(
    sizes: Sizes,
    widths: Widths,
    chunk_rows: int,
    *,
    counters: Part,
    scores: Part,
    chosen: Part | None = None,
    split_lists: Part | None = None,
    queue_entries: Part | None = None,
    pooled_blocks: int = 0,
    summed_queries: Part | None = None,
    container_ends: Part | None = None,
    shortlists: Overlay | None = None,
    stored_estimates: Part | Overlay | None = None,
    rescored: Overlay | None = None,
) -> Workspace[Scratch]:
    """A kernel takes None for a part that its code never names, which saves the host a view.

    It takes no empty tensor, so a part that only this call does not use has one row.
    """
    k_copy, scale_copy = widths.key_copies(sizes.keys)
    q_copy, weights_copy = widths.query_copies(chunk_rows)
    return Workspace(
        Scratch,
        limit=_WORKSPACE_BYTES,
        table=((TABLE_LINES, SEGMENT_ROWS * ceil_div(chunk_rows, SEGMENT_ROWS)), torch.int32),
        boundaries=((sizes.offsets,), torch.int32) if sizes.offsets and not sizes.paged else None,
        split_lists=split_lists,
        counters=counters,
        queue_entries=queue_entries,
        chosen=chosen,
        scores=scores,
        means=((pooled_blocks, widths.dim), torch.float8_e4m3fn) if pooled_blocks else None,
        mean_scales=((pooled_blocks,), torch.float32) if pooled_blocks else None,
        summed_queries=summed_queries,
        container_ends=container_ends,
        shortlists=shortlists,
        stored_estimates=stored_estimates,
        rescored=rescored,
        k_copy=k_copy,
        scale_copy=scale_copy,
        q_copy=q_copy,
        weights_copy=weights_copy,
    )
