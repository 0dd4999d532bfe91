"""Chooses the blocks of each row that sees more than `block_topk` of them.

    kept_blocks[row] = the first block, the last, and the best block_topk - 2 between them

They are listed in ascending order. Scores are rounded to BF16, and the lower block wins a tie. Each
row is one streaming top-k on one vector core.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    Scalar,
    Vector,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.topk.radix_select import digit_by_histogram
from cann_ops_tilelang._ascend.topk.ranks import absent, rank_of
from cann_ops_tilelang._ascend.topk.streaming import BEST, StreamingTopK, whole_groups
from cann_ops_tilelang._jit.programs import Program

from .plan import BLOCKS_TO_SCORE, plan_type

_ALWAYS_KEPT = 0xFFFF0000  # a BF16 rank above that of +inf


@T.macro
def _rank_blocks(last: Scalar, score: Vector, block: Vector) -> Vector:
    always = S.vdup(T.uint32(_ALWAYS_KEPT), "uint32")
    is_inner = S.vcmps(block, last, S.vcmps(block, 0, op="gt"), "lt")
    rank = S.vsel(rank_of(score, bfloat16=True), always, is_inner)
    return S.vsel(rank, absent(), S.vcmps(block, last, op="le"))


@functools.cache
def choose_blocks(cores: int) -> Program:
    """The rows of `kept_blocks` for queries that keep all their blocks are left as they were."""
    rows, width, block_topk = T.dynamic("rows"), T.dynamic("width"), T.dynamic("block_topk")

    @T.prim_func
    def hisa_choose_blocks(
        kept_blocks: T.Tensor((rows, block_topk), "int32"),
        scores: T.Tensor((rows, width), "float32"),
        plan: plan_type(rows),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            topk = StreamingTopK(block_topk, rank_bytes=2, find_digit=digit_by_histogram)

            for turn in T.serial(share(rows, core, cores)):
                row = turn * cores + core
                last = materialize(plan[BLOCKS_TO_SCORE, row])
                if last > 0:
                    ranking = functools.partial(_rank_blocks, last)
                    topk.select(topk.scan(scores, row, 0, whole_groups(last + 1), ranking))
                    with on_pipe("MTE3", BEST):
                        best = topk.best.columns
                        T.copy(best[:block_topk], kept_blocks[row, :], l2_cache_ctrl=KEEP_IN_L2)

    return hisa_choose_blocks
