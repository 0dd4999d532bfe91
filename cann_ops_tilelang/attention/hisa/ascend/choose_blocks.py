"""Choose the blocks of each row that sees more than `block_topk` of them.

A row can see more blocks than UB holds, so they come in segments. The best so far stand before
each new segment, where the lower slot that wins a tie is also the lower block.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.chip import Program
from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    as_type,
    hardware_loop,
    on_pipe,
    schedule_by_hand,
    share,
    short,
)
from cann_ops_tilelang.attention.hisa.contract import BLOCK_SIZES, MAX_CANDIDATES

from . import radix
from .plan import BLOCKS_TO_SCORE, FIELDS, FIRST_BLOCK

SEGMENT = 8192  # blocks: a million keys at the default block size
_MAX_BLOCK_TOPK = MAX_CANDIDATES // min(BLOCK_SIZES)
_ALWAYS_KEPT = 0xFFFF0000  # a BF16 rank above that of +inf

_STAGES = 2
_SCORES, _KEPT = 0, _STAGES  # mutexes, one a stage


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
            scores_ub = T.alloc_shared((_STAGES, SEGMENT), "float32")
            ranks = T.alloc_shared((1, _MAX_BLOCK_TOPK + SEGMENT), "uint32")
            blocks = T.alloc_shared((_MAX_BLOCK_TOPK + SEGMENT,), "int32")
            digits = T.alloc_shared((_MAX_BLOCK_TOPK + SEGMENT,), "uint8")
            slots = T.alloc_shared((1, _MAX_BLOCK_TOPK), "int32")
            kept_ranks = T.alloc_shared((_MAX_BLOCK_TOPK,), "uint32")
            kept = T.alloc_shared((_STAGES, _MAX_BLOCK_TOPK), "int32")
            carry_groups = T.ceildiv(block_topk, radix.GROUP)

            for turn in T.serial(share(rows, core, cores)):
                row = turn * cores + core
                stage = turn % _STAGES
                first_block, visible = plan[FIRST_BLOCK, row], plan[BLOCKS_TO_SCORE, row]
                if visible > 0:
                    for segment in T.serial(T.ceildiv(visible, SEGMENT)):
                        first = segment * SEGMENT
                        groups = T.ceildiv(T.min(SEGMENT, visible - first), radix.GROUP)
                        carried = T.min(segment, 1) * carry_groups  # none into the first segment
                        with on_pipe("MTE2", _SCORES + stage):
                            size = groups * radix.GROUP
                            T.copy(scores[row, first : first + size], scores_ub[stage, :size])

                        with on_pipe("V", _SCORES + stage, _KEPT + stage), T.SimdVF():
                            zero = S.vdup(T.uint32(0), "uint32")
                            for i in hardware_loop(carried * (radix.GROUP // LANES)):
                                is_kept = S.vcmps(S.vci(i * LANES, "int32"), block_topk, op="lt")
                                rank = S.vsel(S.vld(kept_ranks[i * LANES]), zero, is_kept)
                                S.vsts(ranks[0, i * LANES], rank)
                                S.vsts(blocks[i * LANES], S.vld(kept[stage, i * LANES]))

                            always = S.vdup(T.uint32(_ALWAYS_KEPT), "uint32")
                            for i in hardware_loop(groups * (radix.GROUP // LANES)):
                                nth = S.vci(first + i * LANES, "int32")
                                is_inner = S.vcmps(nth, visible - 1, S.vcmps(nth, 0, op="gt"), "lt")
                                earned = radix.rank_of(S.vld(scores_ub[stage, i * LANES]), True)
                                rank = S.vsel(earned, always, is_inner)
                                is_visible = S.vcmps(nth, visible, op="lt")
                                slot = short(carried) * radix.GROUP + i * LANES
                                S.vsts(ranks[0, slot], S.vsel(rank, zero, is_visible))
                                S.vsts(blocks[slot], S.vadds(nth, first_block))

                            radix.best_slots(
                                slots,
                                ranks,
                                digits,
                                0,
                                carried + groups,
                                block_topk,
                                2,
                                radix.digit_by_histogram,
                            )
                            for i in hardware_loop(T.ceildiv(block_topk, LANES)):
                                is_kept = S.vcmps(S.vci(i * LANES, "int32"), block_topk, op="lt")
                                best = as_type(S.vld(slots[0, i * LANES]), "uint32")
                                S.vsts(
                                    kept_ranks[i * LANES], S.vgather2(ranks[0, 0], best, is_kept)
                                )
                                S.vsts(kept[stage, i * LANES], S.vgather2(blocks[0], best, is_kept))

                    with on_pipe("MTE3", _KEPT + stage):
                        T.copy(
                            kept[stage, :block_topk], kept_blocks[row, :], l2_cache_ctrl=KEEP_IN_L2
                        )

    return hisa_choose_blocks
