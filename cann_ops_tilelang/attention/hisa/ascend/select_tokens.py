"""Choose each row's tokens and write their positions."""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    as_type,
    below,
    hardware_loop,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.hisa.contract import MAX_CANDIDATES, MAX_TOPK_TOKENS, Settings

from . import radix
from .plan import BLOCKS_TO_SCORE, CANDIDATES, FIELDS, FIRST_BLOCK, FIRST_SLOT

# For each variant, the most slots in a row and the search for the cut. UB holds two rows of the
# first two, so that one loads while the other is searched.
VARIANTS = {
    "radix4": (8192, radix.digit_by_radix4),
    "general": (8192, radix.digit_by_histogram),
    "wide": (MAX_CANDIDATES, radix.digit_by_histogram),
}

_RANKS, _KEPT, _POSITIONS = range(0, 6, 2)  # mutexes, one a stage


def variant_for(settings: Settings) -> str:
    if (settings.candidates, settings.topk_tokens) == (8192, 2048):
        return "radix4"
    return "general" if settings.candidates <= VARIANTS["general"][0] else "wide"


@functools.cache
def select_tokens(block_size: int, variant: str, cores: int) -> Program:
    """In any variant, the scores of a row whose candidates all fit go unread."""
    rows, width = T.dynamic("rows"), T.dynamic("width")
    block_topk, topk_tokens = T.dynamic("block_topk"), T.dynamic("topk_tokens")
    block_bits = block_size.bit_length() - 1
    capacity, find_digit = VARIANTS[variant]
    stages = 1 if variant == "wide" else 2

    @T.prim_func
    def hisa_select_tokens(
        positions: T.Tensor((rows, topk_tokens), "int32"),
        scores: T.Tensor((rows, width), "float32"),
        plan: T.Tensor((FIELDS, rows), "int32"),
        kept_blocks: T.Tensor((rows, block_topk), "int32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            ranks = T.alloc_shared((stages, capacity), "uint32")
            score_bits = T.view(scores, dtype="uint32")
            digits = T.alloc_shared((capacity,), "uint8")
            kept = T.alloc_shared((stages, capacity // block_size), "int32")
            chosen = T.alloc_shared((stages, MAX_TOPK_TOKENS), "int32")

            for turn in T.serial(share(rows, core, cores)):
                row = turn * cores + core
                stage = turn % stages
                first_block, first_slot = plan[FIRST_BLOCK, row], plan[FIRST_SLOT, row]
                candidates = plan[CANDIDATES, row]
                count = T.min(candidates, topk_tokens)
                groups = T.ceildiv(first_slot + candidates, radix.GROUP)

                # Choose slots.
                if candidates > topk_tokens:
                    with on_pipe("MTE2", _RANKS + stage):
                        slots = groups * radix.GROUP
                        T.copy(score_bits[row, :slots], ranks[stage, :slots])
                    with on_pipe("V", _RANKS + stage, _POSITIONS + stage), T.SimdVF():
                        zero = S.vdup(T.uint32(0), "uint32")
                        for i in hardware_loop(groups * radix.REGISTERS):
                            # Unsigned, a slot before the first is also past the last.
                            place = as_type(S.vci(i * LANES - first_slot, "int32"), "uint32")
                            is_candidate = S.vcmps(place, T.cast(candidates, "uint32"), op="lt")
                            rank = radix.rank_of(S.vld(ranks[stage, i * LANES]))
                            S.vsts(ranks[stage, i * LANES], S.vsel(rank, zero, is_candidate))
                        radix.best_slots(chosen, ranks, digits, stage, groups, count, 4, find_digit)
                else:
                    with on_pipe("V", _POSITIONS + stage), T.SimdVF():
                        for i in hardware_loop(T.ceildiv(count, LANES)):
                            S.vsts(chosen[stage, i * LANES], S.vci(first_slot + i * LANES, "int32"))

                # Move each slot past the blocks that were dropped before its own.
                if plan[BLOCKS_TO_SCORE, row] > 0:
                    with on_pipe("MTE2", _KEPT + stage):
                        T.copy(kept_blocks[row, :], kept[stage, :block_topk])
                    with on_pipe("V", _KEPT + stage, _POSITIONS + stage), T.SimdVF():
                        for i in hardware_loop(T.ceildiv(count, LANES)):
                            is_chosen = below(i * LANES, count)
                            slot = S.vld(chosen[stage, i * LANES])
                            nth = S.vshrs(slot, block_bits, is_chosen)
                            block = S.vgather2(kept[stage, 0], as_type(nth, "uint32"), is_chosen)
                            dropped = S.vsub(S.vadds(block, -first_block), nth)
                            moved = S.vadd(slot, S.vshls(dropped, block_bits))
                            S.vsts(chosen[stage, i * LANES], moved)

                # Count from the window's start, and pad.
                with on_pipe("V", _POSITIONS + stage), T.SimdVF():
                    padding = S.vdup(-1, "int32")
                    for i in hardware_loop(T.ceildiv(topk_tokens, LANES)):
                        is_chosen = below(i * LANES, count)
                        position = S.vadds(S.vld(chosen[stage, i * LANES]), -first_slot)
                        S.vsts(chosen[stage, i * LANES], S.vsel(position, padding, is_chosen))
                with on_pipe("MTE3", _POSITIONS + stage):
                    T.copy(chosen[stage, :topk_tokens], positions[row, :])

    return hisa_select_tokens
