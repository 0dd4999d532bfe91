"""The best few of a row of any length, on one vector core.

The row's scores come in segments, and enter a list of ranks and slots. When the list is full, only
its best stay, and the last of them is a bar that later scores must beat to enter. The list is in
the order of the slots, so the lower one wins a tie. Scores in random order fill the list ever more
slowly. Rising ones cost more time, and nothing else.
"""

from collections.abc import Callable

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    hardware_loop,
    lane_sum,
    materialize,
    on_pipe,
    short,
)
from cann_ops_tilelang.attention.hisa.contract import MAX_TOPK_TOKENS

from . import radix

SEGMENT = 4096
CAPACITY = 4 * SEGMENT  # of the list

_STAGES = 2
_SCORES, LIST, BEST, FIRST_FREE_MUTEX = 0, _STAGES, _STAGES + 1, _STAGES + 2

# The ranks of a register of scores, given their slots. It runs in a vector function.
Ranking = Callable[[Vector, Vector], Vector]


def _entries(size: int) -> radix.Entries:
    return radix.Entries(T.alloc_shared((size,), "uint32"), T.alloc_shared((size,), "int32"))


class Contest:
    """For the best `count`. Ranks must be 0 below their top `rank_bytes` bytes."""

    def __init__(self, count: Scalar, rank_bytes: int, find_digit: radix.Search) -> None:
        self.count, self.rank_bytes, self.find_digit = count, rank_bytes, find_digit
        self.scores = T.alloc_shared((_STAGES, SEGMENT), "float32")
        self.list, self.best = _entries(CAPACITY), _entries(MAX_TOPK_TOKENS)
        self.digits = T.alloc_shared((CAPACITY,), "uint8")
        self.bar, self.tally = T.alloc_shared((8,), "uint32"), T.alloc_shared((8,), "int32")

    @inline
    def enter(
        self, scores: Buffer, row: Scalar, first: Scalar, end: Scalar, ranking: Ranking
    ) -> Scalar:
        """List the row's contenders, and return their number.

        The slots are whole groups from `first` to `end`, and at least `count`.
        """
        size = T.alloc_var("int32")
        size = 0
        self._fetch(scores, row, first, end, 0)
        for segment in T.serial(T.ceildiv(end - first, SEGMENT)):
            start, stage = materialize(first + segment * SEGMENT), segment % _STAGES
            registers = materialize(T.min(SEGMENT, end - start) // LANES)
            if start + SEGMENT < end:
                self._fetch(scores, row, start + SEGMENT, end, (segment + 1) % _STAGES)
            if segment < CAPACITY // SEGMENT:
                with on_pipe("V", _SCORES + stage, LIST), T.SimdVF():
                    self._append_all(size, stage, start, registers, ranking)
                size = size + registers * LANES
            else:
                if size > CAPACITY - SEGMENT:
                    self.choose(size)
                    with on_pipe("V", LIST, BEST), T.SimdVF():
                        self._list_the_best()
                    size = self.count
                with on_pipe("V", _SCORES + stage, LIST), T.SimdVF():
                    self._append_above_bar(size, stage, start, registers, ranking)
                with on_pipe("S", LIST):
                    size = self.tally[0]
        return size

    @inline
    def choose(self, size: Scalar) -> None:
        """Put the best of the list's first `size` in `best`, in order."""
        groups = materialize(T.ceildiv(size, radix.GROUP))
        with on_pipe("V", LIST, BEST), T.SimdVF():
            absent = radix.absent()
            for i in hardware_loop(radix.REGISTERS):
                first = short((groups - 1) * radix.GROUP + i * LANES)
                is_past = S.vcmps(S.vci(T.cast(first, "int32"), "int32"), size, op="ge")
                S.vsts(self.list.ranks[first], absent, is_past)
            search = self.count, self.rank_bytes, self.find_digit
            cut, ties = radix.find_cut(self.list.ranks, self.digits, groups, *search)
            S.vsts(self.bar[0], cut, dist="ONEPT_B32")
            radix.take_best(self.list, self.best, groups, cut, ties)

    @inline
    def _fetch(
        self, scores: Buffer, row: Scalar, start: Scalar, end: Scalar, stage: Scalar
    ) -> None:
        size = T.min(SEGMENT, end - start)
        with on_pipe("MTE2", _SCORES + stage):
            T.copy(scores[row, start : start + size], self.scores[stage, :size])

    @inline
    def _append_all(
        self, size: Scalar, stage: Scalar, start: Scalar, registers: Scalar, ranking: Ranking
    ) -> None:
        for i in hardware_loop(registers):
            slot = S.vci(start + i * LANES, "int32")
            rank = ranking(S.vld(self.scores[stage, i * LANES]), slot)
            S.vsts(self.list.ranks[short(size) + i * LANES], rank)
            S.vsts(self.list.slots[short(size) + i * LANES], slot)

    @inline
    def _append_above_bar(
        self, size: Scalar, stage: Scalar, start: Scalar, registers: Scalar, ranking: Ranking
    ) -> None:
        bar, ones, tally = S.vld(self.bar[0], "BRC_B32"), S.vdup(1, "int32"), S.alloc_var("int32")
        tally = S.vdup(size, "int32")
        for i in hardware_loop(registers):
            slot = S.vci(start + i * LANES, "int32")
            rank = ranking(S.vld(self.scores[stage, i * LANES]), slot)
            enters = S.vcmp(rank, bar, op="gt")
            place = as_type(S.vadd(tally, S.vusqz(enters)), "uint32")
            S.vscatter(rank, self.list.ranks[0], place, enters)
            S.vscatter(slot, self.list.slots[0], place, enters)
            tally = S.vadd(tally, lane_sum(ones, enters))
        S.vsts(self.tally[0], tally, dist="ONEPT_B32")

    @inline
    def _list_the_best(self) -> None:
        for i in hardware_loop(T.ceildiv(self.count, LANES)):
            S.vsts(self.list.ranks[i * LANES], S.vld(self.best.ranks[i * LANES]))
            S.vsts(self.list.slots[i * LANES], S.vld(self.best.slots[i * LANES]))


def whole_groups(slots: Scalar) -> Scalar:
    return T.ceildiv(slots, radix.GROUP) * radix.GROUP


def signed(ranks: Buffer) -> Buffer:
    return T.view(ranks, dtype="int32")
