"""Splits long rows across the vector cores when there are few rows, as split-KV does.

    partials[row, :, s * topk_tokens : (s + 1) * topk_tokens] = the top-k of split s of the row

The row's top-k is among those. Together they fit one list of a streaming top-k, so `select_tokens`
combines them with a single radix select.
"""

import functools
from typing import Any

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    Scalar,
    Vector,
    as_type,
    materialize,
    on_pipe,
    schedule_by_hand,
)
from cann_ops_tilelang._ascend.topk.radix_select import GROUP, digit_by_histogram
from cann_ops_tilelang._ascend.topk.ranks import absent, rank_of
from cann_ops_tilelang._ascend.topk.streaming import BEST, CAPACITY, StreamingTopK, signed
from cann_ops_tilelang._jit.programs import Program

from .plan import CANDIDATES, COLUMNS_TO_SCORE, FIRST_COLUMN, plan_type

RANKS, COLUMNS = range(2)  # the second axis of `partials`


def partials_type() -> Any:
    return T.Tensor((T.dynamic("partial_rows"), 2, CAPACITY), "int32")


def split_count(columns: Scalar, max_splits: Scalar) -> Scalar:
    """If there are several splits, each has at least `MAX_K` columns, so it has a full top-k."""
    return T.min(T.ceildiv(columns, CAPACITY), max_splits)


@T.macro
def rank_tokens(first_column: Scalar, candidates: Scalar, score: Vector, column: Vector) -> Vector:
    # As an unsigned number, a column before the first candidate is also past the last.
    candidate = as_type(S.vadds(column, -first_column), "uint32")
    is_candidate = S.vcmps(candidate, T.cast(candidates, "uint32"), op="lt")
    return S.vsel(rank_of(score), absent(), is_candidate)


@functools.cache
def select_splits(cores: int) -> Program:
    """The splits of all rows go to the cores round-robin. A row of one split is skipped."""
    rows, width = T.dynamic("rows"), T.dynamic("width")

    @T.prim_func
    def hisa_select_splits(
        partials: partials_type(),
        max_splits: T.int32,
        scores: T.Tensor((rows, width), "float32"),
        plan: plan_type(rows),
        topk_tokens: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            topk = StreamingTopK(topk_tokens, rank_bytes=4, find_digit=digit_by_histogram)
            best_ranks = signed(topk.best.ranks)
            split = T.alloc_var("int32", init=core)

            for row in T.serial(rows):
                columns = materialize(plan[COLUMNS_TO_SCORE, row])
                splits = materialize(split_count(columns, max_splits))
                if splits > 1:
                    while split < splits:
                        groups = T.ceildiv(columns, GROUP)
                        first = materialize(T.truncdiv(groups * split, splits) * GROUP)
                        end = materialize(T.truncdiv(groups * (split + 1), splits) * GROUP)
                        window = (
                            materialize(plan[FIRST_COLUMN, row]),
                            materialize(plan[CANDIDATES, row]),
                        )
                        ranking = functools.partial(rank_tokens, *window)
                        topk.select(topk.scan(scores, row, first, end, ranking))

                        own = slice(split * topk_tokens, (split + 1) * topk_tokens)
                        with on_pipe("MTE3", BEST):
                            for line, best in ((RANKS, best_ranks), (COLUMNS, topk.best.columns)):
                                T.copy(
                                    best[:topk_tokens],
                                    partials[row, line, own],
                                    l2_cache_ctrl=KEEP_IN_L2,
                                )
                        split = split + cores
                    split = split - splits

    return hisa_select_splits
