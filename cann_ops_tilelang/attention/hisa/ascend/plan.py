"""Turn each row's window into blocks and slots, once, for all the later stages.

Blocks are counted from the row's first. Its kept blocks, laid end to end, are its slots. Its
candidates are one run of them: the slots before `first_slot` and after the run lie in the first and
last block but outside the window.
"""

import functools
from typing import Any, NamedTuple

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    below,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program

from .edges import Edges

# The plan is an int32 [FIELDS, rows].
FIELDS = 8
ORIGIN = 0  # where the row's blocks begin: at a key of the buffer, or in a row of the page table
FIRST_MEAN = 1  # that of its first block
FIRST_SLOT = 2
CANDIDATES = 3
BLOCKS_TO_SCORE = 4  # all but the last, which may be partial, or 0 if the row keeps them all
SLOTS_TO_SCORE = 5  # up to the last candidate, or 0 if the candidates all fit
GROUP_BLOCKS, GROUP_SLOTS = 6, 7  # the most of those two in the row's group

GROUP = 4  # rows that the scorer takes together; two groups of 64 heads of 128 fill L0A

WINDOWS, _PLAN = range(2)  # mutexes


def plan_type(rows: Scalar) -> Any:
    """The plan of a chunk is some columns of a larger one."""
    return T.StridedTensor((FIELDS, rows), (T.dynamic("plan_stride"), 1), "int32")


class BlockSize(NamedTuple):
    """A kernel is given both, as PTO shifts a scalar only by a constant."""

    keys: Scalar
    bits: Scalar

    @property
    def shift(self) -> Scalar:
        return T.cast(self.bits, "int16")

    def remainder(self, positions: Vector) -> Vector:
        return S.vand(positions, S.vdup(self.keys - 1, "int32"))


class Planner:
    """Plans 64 rows at a time."""

    def __init__(self, plan: Buffer, block: BlockSize, block_topk: Scalar, topk: Scalar) -> None:
        self.plan, self.block, self.block_topk, self.topk = plan, block, block_topk, topk
        self.fields = T.alloc_shared((FIELDS, LANES), "int32")

    def filling(self) -> Any:
        """The scope of the vector function that calls `fill`."""
        return on_pipe("V", WINDOWS, _PLAN)

    @inline
    def fill(
        self, row: Scalar, origin: Vector, first_mean: Vector, first_slot: Vector, length: Vector
    ) -> None:
        """For windows of `length` keys, which is 0 or less for an empty one."""
        shift = self.block.shift
        is_open = S.vcmps(length, 0, below(row, self.plan.shape[1]), "gt")  # masked lanes give 0
        last_block = S.vshrs(S.vadds(S.vadd(first_slot, length), -1), shift, is_open)
        drops_blocks = S.vcmps(last_block, self.block_topk, op="ge")
        dropped_blocks = S.vadds(last_block, 1 - self.block_topk, drops_blocks)
        candidates = S.vsub(length, S.vshls(dropped_blocks, shift), is_open)
        drops_keys = S.vcmps(candidates, self.topk, op="gt")
        S.vsts(self.fields[ORIGIN, 0], origin)
        S.vsts(self.fields[FIRST_MEAN, 0], first_mean)
        S.vsts(self.fields[FIRST_SLOT, 0], first_slot)
        S.vsts(self.fields[CANDIDATES, 0], candidates)
        self._note_work(BLOCKS_TO_SCORE, GROUP_BLOCKS, S.vadds(last_block, 0, drops_blocks))
        self._note_work(SLOTS_TO_SCORE, GROUP_SLOTS, S.vadd(first_slot, candidates, drops_keys))

    @inline
    def _note_work(self, own_field: int, group_field: int, work: Vector) -> None:
        most, lane = S.alloc_var("int32"), S.vci(0, "int32")
        most = work
        for distance in (1, GROUP // 2):
            most = S.vmax(most, S.vselr(most, S.vxor(lane, S.vdup(distance, "int32"))))
        S.vsts(self.fields[own_field, 0], work)
        S.vsts(self.fields[group_field, 0], most)

    @inline
    def write(self, row: Scalar) -> None:
        with on_pipe("MTE3", _PLAN):
            T.copy(self.fields, self.plan[0, row], l2_cache_ctrl=KEEP_IN_L2)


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
def plan_rows(start_words: int, end_words: int, cores: int) -> Program:
    """The windows come as int32 words: one an edge, or two for int64.

    Whole blocks don't overlap, so at most one begins in each cell of the buffer's grid of blocks.
    Its mean has the cell's number.
    """
    rows, offsets_size = T.dynamic("rows"), T.dynamic("offsets_size")

    @T.prim_func
    def hisa_plan_rows(
        plan: T.Tensor((FIELDS, rows), "int32"),
        window_start: T.Tensor((rows * start_words,), "int32"),
        window_end: T.Tensor((rows * end_words,), "int32"),
        offsets: T.Tensor((offsets_size,), "int32"),
        offset_count: T.int32,
        keys: T.int32,
        block_size: T.int32,
        block_bits: T.int32,
        block_topk: T.int32,
        topk_tokens: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            start_ub = T.alloc_shared((LANES * start_words,), "int32")
            end_ub = T.alloc_shared((LANES * end_words,), "int32")
            sequences, block = Edges(offsets, offset_count), BlockSize(block_size, block_bits)
            planner = Planner(plan, block, block_topk, topk_tokens)

            for turn in T.serial(share(T.ceildiv(rows, LANES), core, cores)):
                row = materialize((turn * cores + core) * LANES)
                with on_pipe("MTE2", WINDOWS):
                    T.copy(window_start[row * start_words], start_ub)
                    T.copy(window_end[row * end_words], end_ub)
                with on_pipe("V", WINDOWS), T.SimdVF():
                    sequences.ask(_clamped(start_ub, start_words, keys), keys)
                sequences.search()

                with planner.filling(), T.SimdVF():
                    sequence = sequences.answer()
                    start = _clamped(start_ub, start_words, keys)
                    end = S.vmin(_clamped(end_ub, end_words, keys), sequence.end)
                    first_slot = block.remainder(S.vsub(start, sequence.begin))
                    first_key = S.vsub(start, first_slot)
                    first_mean = S.vshrs(first_key, block.shift)
                    planner.fill(row, first_key, first_mean, first_slot, S.vsub(end, start))
                planner.write(row)

    return hisa_plan_rows
