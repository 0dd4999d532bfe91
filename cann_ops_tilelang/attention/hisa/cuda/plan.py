"""What a call's shapes and settings decide: its chunks of rows, its kernels and its workspace.

`planners` works these out for each mode, and `stages` follows them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    MAX_ITEM_ROWS,
)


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
    # It pays in a chunk of so many rows, where over half as many have the same keys.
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
    boundaries: Any  # the sequences' offsets, clamped and made ascending
    split_lists: Any  # the shortlists of rows that are split over several CTAs
    counters: Tensor  # of the work queues, or in the exact mode of the split rows or the tickets
    queue_entries: Any
    chosen: Any  # the blocks that each row keeps
    scores: Tensor
    means: Any
    mean_scales: Any
    # With `candidate_topk`. Except in a decoding step, the last three lie within `scores`.
    summed_queries: Any
    container_ends: Any
    shortlists: Any
    stored_estimates: Any
    rescored: Any
    # The inputs that the kernels can't take as they are. See `widening`.
    k_copy: Any
    scale_copy: Any
    q_copy: Any
    weights_copy: Any


@dataclass(frozen=True, kw_only=True)
class Plan:
    chunks: list[Chunk]
    workspace: Workspace[Scratch]
    # These three are explained in `row_table.Rounds`.
    capacity: int
    min_pitch: int = 1
    group_rows: int
    max_short_keys: int  # rows with more are long, and are left out of the launched rounds
    long_group_rows: int = 0  # 0 if no row can be long
    exact: bool = True  # whether the launched rounds score every visible key
    drops_blocks: bool = False  # False if no row can
    drops_tokens: bool
    few_rows: bool  # each has an SM to itself
    fuses_plan: bool = False  # the first scorer also plans the rows, as in a decoding step
    stripe_rows: int = 0  # 0 if the means are scored query-major
    splits: int = 1  # the CTAs that select from one row
    queues: QueueShape | None = None  # None if no row can be scored key-major
    min_listed_rows: int = 0  # see `plan_rows.ChunkWindows`
    candidates: CandidateShape | None = None  # None unless `candidates.rescore` has rows
    estimating_step: bool = False  # whether this is a step of `candidates.decode`
