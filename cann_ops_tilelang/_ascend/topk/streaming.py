"""Streaming top-k: the best `k` scores of a row of any length, on one vector core.

    scores in GM -MTE2-> a segment -V: rank, filter-> `list` -V: radix select-> `best`
                                             ^          ^                         |
                                         threshold <----+-- if the list was full -+

The next segment is loaded while this one is ranked and appended to the list. When the list is full,
a radix select keeps its best `k`. The lowest of those becomes the threshold, and from then on only
greater scores are appended. The list is in column order, so the lower column wins a tie.

On scores in random order the threshold rises quickly, and the list fills ever more slowly. Scores
that keep rising take more radix selects, and the result is exact all the same.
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

from .radix_select import GROUP, REGISTERS, DigitSearch, Entries, Search, compact, find_threshold
from .ranks import absent

SEGMENT = 4096  # scores in one load from GM
CAPACITY = 4 * SEGMENT  # entries in the list
MAX_K = CAPACITY // 2

_STAGES = 2
# Mutexes: one for each stage of the scores, and one each for `list` and `best`.
_SCORES, LIST, BEST, FIRST_FREE_MUTEX = 0, _STAGES, _STAGES + 1, _STAGES + 2

# Gives the ranks of a register of scores, from the scores and their columns, inside `T.SimdVF`.
Ranking = Callable[[Vector, Vector], Vector]


def _entries(size: int) -> Entries:
    return Entries(T.alloc_shared((size,), "uint32"), T.alloc_shared((size,), "int32"))


class StreamingTopK:
    """Call `select(scan(...))` for each row, and then read `best` under the mutex `BEST`.

    `k` is at most `MAX_K`. Ranks must be 0 below their top `rank_bytes` bytes.
    """

    def __init__(self, k: Scalar, rank_bytes: int, find_digit: DigitSearch) -> None:
        self.k, self.search = k, Search(k, rank_bytes, find_digit)
        self.scores = T.alloc_shared((_STAGES, SEGMENT), "float32")
        self.list, self.best = _entries(CAPACITY), _entries(MAX_K)
        self.digits = T.alloc_shared((CAPACITY,), "uint8")
        self.threshold = T.alloc_shared((8,), "uint32")
        self.new_size = T.alloc_shared((8,), "int32")

    @inline
    def scan(
        self, scores: Buffer, row: Scalar, first: Scalar, end: Scalar, ranking: Ranking
    ) -> Scalar:
        """Fill the list with entries that include the row's best `k`, and return their number.

        The columns from `first` to `end` must be whole groups, and at least `k`.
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
                    self.select(size)
                    with on_pipe("V", LIST, BEST), T.SimdVF():
                        self._restart_from_best()
                    size = self.k
                with on_pipe("V", _SCORES + stage, LIST), T.SimdVF():
                    self._append_greater(size, stage, start, registers, ranking)
                with on_pipe("S", LIST):
                    size = self.new_size[0]
        return size

    @inline
    def select(self, size: Scalar) -> None:
        """Put the best `k` of the list's first `size` entries in `best`, in column order."""
        groups = materialize(T.ceildiv(size, GROUP))
        with on_pipe("V", LIST, BEST), T.SimdVF():
            padding = absent()
            for i in hardware_loop(REGISTERS):
                first = short((groups - 1) * GROUP + i * LANES)
                is_past = S.vcmps(S.vci(T.cast(first, "int32"), "int32"), size, op="ge")
                S.vsts(self.list.ranks[first], padding, is_past)
            threshold, ties = find_threshold(self.list.ranks, self.digits, groups, self.search)
            S.vsts(self.threshold[0], threshold, dist="ONEPT_B32")
            compact(self.list, self.best, groups, threshold, ties)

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
            column = S.vci(start + i * LANES, "int32")
            rank = ranking(S.vld(self.scores[stage, i * LANES]), column)
            S.vsts(self.list.ranks[short(size) + i * LANES], rank)
            S.vsts(self.list.columns[short(size) + i * LANES], column)

    @inline
    def _append_greater(
        self, size: Scalar, stage: Scalar, start: Scalar, registers: Scalar, ranking: Ranking
    ) -> None:
        threshold, ones, new_size = (
            S.vld(self.threshold[0], "BRC_B32"),
            S.vdup(1, "int32"),
            S.alloc_var("int32"),
        )
        new_size = S.vdup(size, "int32")
        for i in hardware_loop(registers):
            column = S.vci(start + i * LANES, "int32")
            rank = ranking(S.vld(self.scores[stage, i * LANES]), column)
            is_greater = S.vcmp(rank, threshold, op="gt")
            position = as_type(S.vadd(new_size, S.vusqz(is_greater)), "uint32")
            S.vscatter(rank, self.list.ranks[0], position, is_greater)
            S.vscatter(column, self.list.columns[0], position, is_greater)
            new_size = S.vadd(new_size, lane_sum(ones, is_greater))
        S.vsts(self.new_size[0], new_size, dist="ONEPT_B32")

    @inline
    def _restart_from_best(self) -> None:
        for i in hardware_loop(T.ceildiv(self.k, LANES)):
            S.vsts(self.list.ranks[i * LANES], S.vld(self.best.ranks[i * LANES]))
            S.vsts(self.list.columns[i * LANES], S.vld(self.best.columns[i * LANES]))


def whole_groups(columns: Scalar) -> Scalar:
    """Round a number of columns up to a multiple of `GROUP`."""
    return T.ceildiv(columns, GROUP) * GROUP


def signed(ranks: Buffer) -> Buffer:
    """View ranks as int32, to copy them to or from an int32 tensor."""
    return T.view(ranks, dtype="int32")
