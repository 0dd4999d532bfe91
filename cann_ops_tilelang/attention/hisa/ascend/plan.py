"""Turn each row's window into blocks and slots, once, for all the later stages.

A row's kept blocks, laid end to end, are its slots. Its candidates are one run of them: the slots
before `first_slot` and after the run lie in the first and last block but outside the window.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._programs import Program

# The plan is an int32 [FIELDS, rows].
FIELDS = 6
FIRST_BLOCK = 0
BLOCKS_TO_SCORE = 1  # all the visible blocks, or 0 if the row keeps them all
FIRST_KEY = 2  # of the first block, or GATHERED if the row drops blocks
SLOTS_TO_SCORE = 3  # up to the last candidate, or 0 if the candidates all fit
FIRST_SLOT = 4
CANDIDATES = 5

GATHERED = -1

_WINDOWS, _PLAN = range(2)  # mutexes


def block_start(block: Scalar, block_size: int) -> Scalar:
    """The position of a block's first key."""
    return block * block_size


@T.macro
def _clamped(words: Buffer, words_per_edge: int, keys: Scalar) -> Vector:
    """A register of window edges in [0, keys], from int32 or from the two words of int64."""
    if words_per_edge == 1:
        edge = S.vmins(S.vmaxs(S.vld(words[0]), 0), keys)
    else:
        low, high = S.vld2(words[0], "DINTLV_B32")
        small = as_type(S.vmins(as_type(low, "uint32"), T.cast(keys, "uint32")), "int32")
        positive = S.vsel(S.vdup(keys, "int32"), small, S.vcmps(high, 0, op="gt"))
        edge = S.vsel(S.vdup(0, "int32"), positive, S.vcmps(high, 0, op="lt"))
    return edge


@functools.cache
def plan_rows(start_words: int, end_words: int, block_size: int, cores: int) -> Program:
    """The windows come as int32 words: one an edge, or two for int64."""
    rows = T.dynamic("rows")
    block_bits = block_size.bit_length() - 1

    @T.prim_func
    def hisa_plan_rows(
        plan: T.Tensor((FIELDS, rows), "int32"),
        window_start: T.Tensor((rows * start_words,), "int32"),
        window_end: T.Tensor((rows * end_words,), "int32"),
        keys: T.int32,
        block_topk: T.int32,
        topk_tokens: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            start_ub = T.alloc_shared((LANES * start_words,), "int32")
            end_ub = T.alloc_shared((LANES * end_words,), "int32")
            plan_ub = T.alloc_shared((FIELDS, LANES), "int32")

            for turn in T.serial(share(T.ceildiv(rows, LANES), core, cores)):
                row = (turn * cores + core) * LANES
                with on_pipe("MTE2", _WINDOWS):
                    T.copy(window_start[row * start_words], start_ub)
                    T.copy(window_end[row * end_words], end_ub)

                with on_pipe("V", _WINDOWS, _PLAN), T.SimdVF():
                    start = _clamped(start_ub, start_words, keys)
                    end = _clamped(end_ub, end_words, keys)
                    is_open = S.vcmp(start, end, op="lt")  # masked lanes come out as 0
                    first_block = S.vshrs(start, block_bits)
                    first_key = S.vshls(first_block, block_bits)
                    end_block = S.vshrs(S.vadds(end, block_size - 1), block_bits)
                    visible = S.vsub(end_block, first_block, is_open)
                    drops_blocks = S.vcmps(visible, block_topk, op="gt")
                    dropped_keys = S.vshls(S.vadds(visible, -block_topk), block_bits, drops_blocks)
                    first_slot = S.vsub(start, first_key)
                    candidates = S.vsub(S.vsub(end, start), dropped_keys, is_open)
                    drops_keys = S.vcmps(candidates, topk_tokens, op="gt")
                    gathered = S.vdup(GATHERED, "int32")
                    S.vsts(plan_ub[FIRST_BLOCK, 0], first_block)
                    S.vsts(plan_ub[BLOCKS_TO_SCORE, 0], S.vadds(visible, 0, drops_blocks))
                    S.vsts(plan_ub[FIRST_KEY, 0], S.vsel(gathered, first_key, drops_blocks))
                    S.vsts(plan_ub[SLOTS_TO_SCORE, 0], S.vadd(first_slot, candidates, drops_keys))
                    S.vsts(plan_ub[FIRST_SLOT, 0], first_slot)
                    S.vsts(plan_ub[CANDIDATES, 0], candidates)

                with on_pipe("MTE3", _PLAN):
                    T.copy(plan_ub, plan[0, row], l2_cache_ctrl=KEEP_IN_L2)

    return hisa_plan_rows
