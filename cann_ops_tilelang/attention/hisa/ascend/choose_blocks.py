"""Choose the blocks of each row that sees more than `block_topk` of them.

A row can see more blocks than UB holds, so they come in segments. The best so far stand before
each new segment, where the lower slot that wins a tie is also the lower block.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Scalar,
    as_type,
    below,
    hardware_loop,
    on_pipe,
    schedule_by_hand,
    share,
    short,
)
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.hisa.contract import BLOCK_SIZES, MAX_CANDIDATES

from . import radix
from .plan import BLOCKS_TO_SCORE, FIELDS, FIRST_BLOCK

SEGMENT = 8192  # blocks: a million keys at the default block size
_MAX_BLOCK_TOPK = MAX_CANDIDATES // min(BLOCK_SIZES)
_ALWAYS_KEPT = 0xFFFF0000  # a BF16 rank above that of +inf

_STAGES = 2
_SCORES, _KEPT = 0, _STAGES  # mutexes, one a stage


class _Contest:
    """The blocks in contention: the best so far, then a segment. Its methods run in `T.SimdVF`."""

    def __init__(self, block_topk: Scalar) -> None:
        self.block_topk = block_topk
        self.scores = T.alloc_shared((_STAGES, SEGMENT), "float32")
        self.ranks = T.alloc_shared((1, _MAX_BLOCK_TOPK + SEGMENT), "uint32")
        self.blocks = T.alloc_shared((_MAX_BLOCK_TOPK + SEGMENT,), "int32")
        self.digits = T.alloc_shared((_MAX_BLOCK_TOPK + SEGMENT,), "uint8")
        self.best_slots = T.alloc_shared((1, _MAX_BLOCK_TOPK), "int32")
        self.best_ranks = T.alloc_shared((_MAX_BLOCK_TOPK,), "uint32")
        self.best_blocks = T.alloc_shared((_STAGES, _MAX_BLOCK_TOPK), "int32")

    @inline
    def enter_best(self, stage: Scalar, groups: Scalar) -> None:
        absent = S.vdup(T.uint32(0), "uint32")
        for i in hardware_loop(groups * radix.REGISTERS):
            is_kept = below(i * LANES, self.block_topk)
            rank = S.vsel(S.vld(self.best_ranks[i * LANES]), absent, is_kept)
            S.vsts(self.ranks[0, i * LANES], rank)
            S.vsts(self.blocks[i * LANES], S.vld(self.best_blocks[stage, i * LANES]))

    @inline
    def enter_segment(
        self,
        stage: Scalar,
        after: Scalar,
        groups: Scalar,
        first: Scalar,
        first_block: Scalar,
        visible: Scalar,
    ) -> None:
        """Behind `after` groups, enter the row's visible blocks from its `first`-th on."""
        absent = S.vdup(T.uint32(0), "uint32")
        always = S.vdup(T.uint32(_ALWAYS_KEPT), "uint32")
        for i in hardware_loop(groups * radix.REGISTERS):
            nth = S.vci(first + i * LANES, "int32")
            earned = radix.rank_of(S.vld(self.scores[stage, i * LANES]), bfloat16=True)
            is_inner = S.vcmps(nth, visible - 1, S.vcmps(nth, 0, op="gt"), "lt")
            rank = S.vsel(S.vsel(earned, always, is_inner), absent, S.vcmps(nth, visible, op="lt"))
            slot = short(after) * radix.GROUP + i * LANES
            S.vsts(self.ranks[0, slot], rank)
            S.vsts(self.blocks[slot], S.vadds(nth, first_block))

    @inline
    def keep_best(self, stage: Scalar, groups: Scalar) -> None:
        count, search = self.block_topk, radix.digit_by_histogram
        radix.best_slots(self.best_slots, self.ranks, self.digits, 0, groups, count, 2, search)
        for i in hardware_loop(T.ceildiv(count, LANES)):
            is_kept = below(i * LANES, count)
            slots = as_type(S.vadds(S.vld(self.best_slots[0, i * LANES]), 0, is_kept), "uint32")
            S.vsts(self.best_ranks[i * LANES], S.vgather2(self.ranks[0, 0], slots, is_kept))
            S.vsts(self.best_blocks[stage, i * LANES], S.vgather2(self.blocks[0], slots, is_kept))


@functools.cache
def choose_blocks(cores: int) -> Program:
    """Other rows of `kept_blocks` are left as they were."""
    rows, width, block_topk = T.dynamic("rows"), T.dynamic("width"), T.dynamic("block_topk")

    @T.prim_func
    def hisa_choose_blocks(
        kept_blocks: T.Tensor((rows, block_topk), "int32"),
        scores: T.Tensor((rows, width), "float32"),
        plan: T.Tensor((FIELDS, rows), "int32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            contest = _Contest(block_topk)

            for turn in T.serial(share(rows, core, cores)):
                row = turn * cores + core
                stage = turn % _STAGES
                first_block, visible = plan[FIRST_BLOCK, row], plan[BLOCKS_TO_SCORE, row]
                if visible > 0:
                    for segment in T.serial(T.ceildiv(visible, SEGMENT)):
                        first = segment * SEGMENT
                        groups = T.ceildiv(T.min(SEGMENT, visible - first), radix.GROUP)
                        best_groups = T.min(segment, 1) * T.ceildiv(block_topk, radix.GROUP)
                        with on_pipe("MTE2", _SCORES + stage):
                            size = groups * radix.GROUP
                            T.copy(scores[row, first : first + size], contest.scores[stage, :size])
                        with on_pipe("V", _SCORES + stage, _KEPT + stage), T.SimdVF():
                            contest.enter_best(stage, best_groups)
                            contest.enter_segment(
                                stage, best_groups, groups, first, first_block, visible
                            )
                            contest.keep_best(stage, best_groups + groups)

                    with on_pipe("MTE3", _KEPT + stage):
                        T.copy(
                            contest.best_blocks[stage, :block_topk],
                            kept_blocks[row, :],
                            l2_cache_ctrl=KEEP_IN_L2,
                        )

    return hisa_choose_blocks
