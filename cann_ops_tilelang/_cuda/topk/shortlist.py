"""What the steps of the streaming top-k work on: a row of scores, and a shortlist of its best."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.topk.shapes import ShortlistShape


@dataclass(frozen=True)
class ScoreRow:
    """The columns `[begin, end)` of one row of FP32 scores in global memory."""

    scores: Buffer  # flat
    offset: Expr  # of column 0, in vectors of four
    begin: Expr
    end: Expr
    digits: int  # as in `radix_select.Selection`

    def __getitem__(self, column: Expr) -> Expr:
        return self.scores[self.offset * 4 + column]

    def fetch(self, vector: Expr, target: Buffer, target_vector: Expr) -> Expr:
        """Start to copy a vector of four scores to shared memory."""
        index = (materialize(self.offset + vector) * 4,)
        return tiles.fetch_elements(self.scores, index, target, (target_vector * 4,), 4, None)


@dataclass(frozen=True)
class Shortlist:
    """The scores that may still be among the best `topk`, by ascending column, in shared memory.

    Its length is in a register of each thread, and so is passed beside it.
    """

    topk: int
    threads: int
    capacity: int
    staged: Buffer  # the scores that the filter will look at next
    scores: Buffer
    columns: Buffer
    warp_tables: Buffer  # two for `share_among_warps`, in turn, so that a step needs one barrier
    overflow: Buffer  # the first column that did not fit, and the number of entries before it

    @property
    def filtering_threads(self) -> int:
        """The CTA's first threads, for each of which `staged` holds a pack."""
        return int(self.staged.shape[0]) // 32


@T.macro
def allocate_shortlist(
    topk: int, shape: ShortlistShape, cta_threads: int | None = None
) -> Shortlist:
    """A CTA may have more threads than `shape` has. The others then take no scores in the filter.

    TileLang sorts shared memory by name. These names keep the large buffers aligned.
    """
    threads, capacity = shape.threads if cta_threads is None else cta_threads, shape.capacity
    assert threads >= shape.threads
    staged = T.alloc_shared((shape.threads * 32,), T.float32)
    scores = T.alloc_shared((capacity,), T.float32)
    score_columns = T.alloc_shared((capacity,), T.int32)
    warp_tables = T.alloc_shared((2, threads // 32), T.int32)
    stopped = T.alloc_shared((2,), T.int32)
    return Shortlist(topk, threads, capacity, staged, scores, score_columns, warp_tables, stopped)


@T.macro
def await_own_fetches() -> None:
    T.ptx_commit_group()
    T.ptx_wait_group(0)


@T.macro
def await_all_fetches() -> None:
    await_own_fetches()
    T.sync_threads()
