"""The plan of HISA, which keeps some blocks of each row."""

from typing import NamedTuple

import torch

from cann_ops_tilelang._cuda import HOPPER
from cann_ops_tilelang._cuda.workspace import Part, bytes_of
from cann_ops_tilelang._sizes import ceil_div, chunks, even_share
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.plan import Chunk, Plan, QueueShape, Schedule, Sizes
from cann_ops_tilelang.attention.hisa.cuda.planners.common import (
    MAX_CHUNK_ROWS,
    can_fuse_plan,
    make_workspace,
    row_counters,
)
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    COUNTER_HEADER,
    COUNTER_STRIDE,
    MAX_STRIPE_ROWS,
    SCORE_SPAN,
    TABLE_LINES,
    TILE,
    max_group_rows,
)
from cann_ops_tilelang.attention.hisa.widening import Widths

# With more tiles of means, the query-major scorer has enough work to hide a row group's start.
_MAX_STRIPED_TILES, _STRIPE_TEAMS_PER_SM = 16, 4


def plan_blocks(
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
    fitting_queues = min(budget // queue_bytes(queue_rows), MAX_CHUNK_ROWS // queue_rows)
    queues = even_share(ceil_div(sizes.rows, queue_rows), max(fitting_queues, 1))
    chunk_rows = queues * queue_rows

    whole_blocks = sizes.keys // settings.block_size if drops_blocks and not sizes.paged else 0
    return Plan(
        chunks=[Chunk(first, rows, rounds=1) for first, rows in chunks(sizes.rows, chunk_rows)],
        capacity=chunk_rows * width // TILE,
        min_pitch=width // TILE,
        group_rows=max_group_rows(widths.heads, arch),
        max_short_keys=sizes.keys,
        exact=False,
        drops_blocks=drops_blocks,
        drops_tokens=drops_tokens,
        few_rows=sizes.rows <= sms,
        fuses_plan=drops_blocks and not lists and can_fuse_plan(sizes, chunk_rows, arch),
        stripe_rows=_stripe_rows(min(sizes.rows, chunk_rows), whole_blocks, schedule, arch, sms),
        queues=QueueShape(queue_rows, schedule.item_rows, lists.regions) if lists else None,
        min_listed_rows=schedule.min_listed_rows if lists else 0,
        workspace=make_workspace(
            sizes,
            widths,
            chunk_rows,
            counters=lists.counters(queues, queue_rows) if lists else row_counters(1),
            queue_entries=lists.entries(queues, queue_rows) if lists else None,
            # Two more rows hold the `SPARE_TILES`.
            chosen=((chunk_rows + 2, settings.block_topk), torch.int32),
            scores=((chunk_rows + 2, width), torch.float32),
            pooled_blocks=whole_blocks,
        ),
    )


def _stripe_rows(rows: int, means: int, schedule: Schedule, arch: str, sms: int) -> int:
    """The rows of a stripe, chosen so that a chunk's work items make whole waves of the teams."""
    tiles = ceil_div(means, TILE)
    if arch != HOPPER or rows < schedule.min_listed_rows or not 0 < tiles <= _MAX_STRIPED_TILES:
        return 0
    stripes = max(_STRIPE_TEAMS_PER_SM * sms // tiles, 1)
    return ceil_div(even_share(rows, stripes * MAX_STRIPE_ROWS), stripes)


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
