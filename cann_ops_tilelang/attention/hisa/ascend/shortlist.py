"""With few rows, cut each long one into parts, and choose the best of each on a core of its own.

The row's best are among those. Laid end to end, they make one list of a contest.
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
from cann_ops_tilelang._jit.programs import Program

from . import radix
from .contest import BEST, CAPACITY, Contest, signed
from .plan import CANDIDATES, FIRST_SLOT, SLOTS_TO_SCORE, plan_type

RANKS, SLOTS = range(2)  # the two lines of a row's shortlist


def shortlists_type() -> Any:
    return T.Tensor((T.dynamic("shortlists"), 2, CAPACITY), "int32")


def parts_of(slots: Scalar, most_parts: Scalar) -> Scalar:
    """Where there are several, each has at least half a list: all that a row may keep."""
    return T.min(T.ceildiv(slots, CAPACITY), most_parts)


@T.macro
def rank_tokens(first_slot: Scalar, candidates: Scalar, score: Vector, slot: Vector) -> Vector:
    # Unsigned, a slot before the first is also past the last.
    place = as_type(S.vadds(slot, -first_slot), "uint32")
    is_candidate = S.vcmps(place, T.cast(candidates, "uint32"), op="lt")
    return S.vsel(radix.rank_of(score), radix.absent(), is_candidate)


@functools.cache
def shortlist_tokens(cores: int) -> Program:
    """The parts of all rows are dealt to the cores in turn. A row of one part is left alone."""
    rows, width = T.dynamic("rows"), T.dynamic("width")

    @T.prim_func
    def hisa_shortlist_tokens(
        lists: shortlists_type(),
        most_parts: T.int32,
        scores: T.Tensor((rows, width), "float32"),
        plan: plan_type(rows),
        topk_tokens: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            contest = Contest(topk_tokens, 4, radix.digit_by_histogram)
            best_ranks = signed(contest.best.ranks)
            part = T.alloc_var("int32", init=core)

            for row in T.serial(rows):
                slots = materialize(plan[SLOTS_TO_SCORE, row])
                parts = materialize(parts_of(slots, most_parts))
                if parts > 1:
                    while part < parts:
                        groups = T.ceildiv(slots, radix.GROUP)
                        first = materialize(T.truncdiv(groups * part, parts) * radix.GROUP)
                        end = materialize(T.truncdiv(groups * (part + 1), parts) * radix.GROUP)
                        window = (
                            materialize(plan[FIRST_SLOT, row]),
                            materialize(plan[CANDIDATES, row]),
                        )
                        ranking = functools.partial(rank_tokens, *window)
                        contest.choose(contest.enter(scores, row, first, end, ranking))

                        own = slice(part * topk_tokens, (part + 1) * topk_tokens)
                        with on_pipe("MTE3", BEST):
                            for line, best in ((RANKS, best_ranks), (SLOTS, contest.best.slots)):
                                T.copy(
                                    best[:topk_tokens],
                                    lists[row, line, own],
                                    l2_cache_ctrl=KEEP_IN_L2,
                                )
                        part = part + cores
                    part = part - parts

    return hisa_shortlist_tokens
