"""Multi-pass radix select: the best `k` of a row of 16-bit ranks in GM, on one vector core.

    pass 1   a histogram of the ranks' high bytes           -> the threshold's high byte
    pass 2   one of the low bytes, where the high is equal  -> the threshold, and the ties to take
    pass 3   the ranks greater than the threshold, and the first so many equal to it

Each pass streams the row through UB:  GM -MTE2-> a segment, in two stages -V-> counts or offsets

No list is kept, so `k` may be larger than a streaming top-k allows, and the time does not depend on
the ranks. The results come a segment at a time, in order, and the earlier entry wins a tie.
"""

from typing import NamedTuple

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    BYTE_LANES,
    LANES,
    SHORT_LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    hardware_loop,
    materialize,
    on_pipe,
)

from .radix_select import digit_of_bins

SEGMENT = 8192  # ranks in one load from GM; a segment's counts and offsets fit in 16 bits
STAGES = 2

# Mutexes: one for each stage of the ranks, and one for `offsets` with their count.
_RANKS, OFFSETS, FIRST_FREE_MUTEX = 0, STAGES, STAGES + 1

_DIGITS = 256
_THRESHOLD, _WANTED = range(2)


class Row(NamedTuple):
    """`ranks[number, first : first + length]`. They are declared as int16, and order as uint16."""

    ranks: Buffer
    number: Scalar
    first: Scalar
    length: Scalar

    @property
    def segments(self) -> Scalar:
        return T.ceildiv(self.length, SEGMENT)

    def size_of(self, segment: Scalar) -> Scalar:
        return materialize(T.min(SEGMENT, self.length - segment * SEGMENT))


def _count(mask: Vector, ones: Vector) -> Vector:
    """The number of 16-bit lanes in `mask`, in every lane. The sum itself has 32 bits."""
    return S.vdupv(as_type(S.vcadd(ones, mask), "int16"))


class MultipassTopK:
    """For each row call `find_threshold`, and then `fetch`, `filter` and `count` for each segment.

    `k` is below 2^15, and at most the row's length.
    """

    def __init__(self, k: Scalar) -> None:
        self.k = k
        self.ranks = T.alloc_shared((STAGES, SEGMENT), "int16")
        self.at_most = T.alloc_shared((_DIGITS,), "uint32")  # the cumulative histogram
        self.state = T.alloc_shared((2, 8), "uint32")
        self.offsets = T.alloc_shared((SEGMENT,), "int16")
        self.taken = T.alloc_shared((16,), "int16")

    @inline
    def find_threshold(self, row: Row) -> None:
        with T.SimdVF():
            self._set(_THRESHOLD, S.vdup(T.uint32(0), "uint32"))
            self._set(_WANTED, S.vdup(T.cast(self.k, "uint32"), "uint32"))
        for is_low in (False, True):
            with T.SimdVF():
                for i in hardware_loop(_DIGITS // LANES):
                    S.vsts(self.at_most[i * LANES], S.vdup(T.uint32(0), "uint32"))
            for segment in T.serial(row.segments):
                stage, size = segment % STAGES, row.size_of(segment)
                self.fetch(row, segment)
                with on_pipe("V", _RANKS + stage), T.SimdVF():
                    self._add_to_histogram(stage, size, is_low)
            with T.SimdVF():
                self._settle_digit()

    @inline
    def fetch(self, row: Row, segment: Scalar) -> None:
        stage, size = segment % STAGES, row.size_of(segment)
        first = materialize(row.first + segment * SEGMENT)
        with on_pipe("MTE2", _RANKS + stage):
            T.copy(row.ranks[row.number, first : first + size], self.ranks[stage, :size])

    @inline
    def filter(self, row: Row, segment: Scalar) -> None:
        """List in `offsets` where the segment's entries of the top `k` stand in it."""
        stage, size = segment % STAGES, row.size_of(segment)
        with on_pipe("V", _RANKS + stage, OFFSETS), T.SimdVF():
            # Both are below 2^16, so they are the first halves of their words.
            threshold = S.vld(self._as("uint16", self.state)[_THRESHOLD, 0], "BRC_B16")
            ties, taken = S.alloc_var("int16"), S.alloc_var("int16")
            ties = S.vld(self._as("int16", self.state)[_WANTED, 0], "BRC_B16")
            taken = S.vdup(T.int16(0), "int16")
            ones, halves = S.vdup(T.int16(1), "int16"), S.pset(16)
            for i in hardware_loop(T.ceildiv(size, SHORT_LANES)):
                inside = S.update_mask(size - i * SHORT_LANES, 16)
                rank = as_type(S.vld(self.ranks[stage, i * SHORT_LANES]), "uint16")
                is_equal = S.vcmp(rank, threshold, inside, "eq")
                is_wanted = S.vcmp(S.vusqz(is_equal, "int16"), ties, is_equal, "lt")
                is_taken = S.por(S.vcmp(rank, threshold, inside, "gt"), is_wanted, halves)
                position = as_type(S.vadd(taken, S.vusqz(is_taken, "int16")), "uint16")
                offset = S.vci(T.cast(i * SHORT_LANES, "int16"), "int16")
                S.vscatter(offset, self.offsets[0], position, is_taken)
                ties = S.vsub(ties, _count(is_wanted, ones))
                taken = S.vadd(taken, _count(is_taken, ones))
            S.vsts(self._as("int16", self.state)[_WANTED, 0], ties, dist="ONEPT_B16")
            S.vsts(self.taken[0], taken, dist="ONEPT_B16")

    @inline
    def count(self) -> Scalar:
        """Wait for `filter`, and return the number of its offsets."""
        with on_pipe("S", OFFSETS):
            taken = materialize(T.cast(self.taken[0], "int32"))
        return taken

    def offsets_at(self, register: Scalar) -> Vector:
        """64 offsets as int32. Call this in `T.SimdVF`, under the mutex `OFFSETS`."""
        return as_type(S.vld(self.offsets[register * LANES], "UNPK_B16"), "int32")

    @inline
    def _add_to_histogram(self, stage: Scalar, size: Scalar, is_low: bool) -> None:
        bins = S.alloc_local((2,), "uint16")
        for half in T.unroll(2, explicit=True):
            bins[half] = S.vdup(T.uint16(0), "uint16")
        if is_low:
            high_digit = S.vld(self._as("uint8", self.state)[_THRESHOLD, 0], "BRC_B8")
        for i in hardware_loop(T.ceildiv(size, BYTE_LANES)):
            inside = S.update_mask(size - i * BYTE_LANES, 8)
            low, high = S.vld2(
                self._as("uint8", self.ranks)[stage, 2 * i * BYTE_LANES], "DINTLV_B8"
            )
            counted = S.vcmp(high, high_digit, inside, "eq") if is_low else inside
            for half in (0, 1):
                S.chistv2(bins[half], low if is_low else high, counted, bin=half)
        for quarter in (0, 1, 2, 3):
            own = S.vunpack(bins[quarter // 2], quarter % 2)
            S.vsts(self.at_most[quarter * LANES], S.vadd(S.vld(self.at_most[quarter * LANES]), own))

    @inline
    def _settle_digit(self) -> None:
        """Append a digit to the threshold, and want fewer by the ranks that are greater."""
        at_most = S.alloc_local((_DIGITS // LANES,), "uint32")
        for quarter in T.unroll(_DIGITS // LANES, explicit=True):
            at_most[quarter] = S.vld(self.at_most[quarter * LANES])
        total, wanted = S.vld(self.at_most[_DIGITS - 1], "BRC_B32"), self._get(_WANTED)
        digit, greater = digit_of_bins(at_most, total, wanted)
        self._set(_THRESHOLD, S.vor(S.vshls(self._get(_THRESHOLD), 8), digit))
        self._set(_WANTED, S.vsub(wanted, greater))

    def _get(self, field: int) -> Vector:
        return S.vld(self.state[field, 0], "BRC_B32")

    @inline
    def _set(self, field: int, value: Vector) -> None:
        S.vsts(self.state[field, 0], value, dist="ONEPT_B32")

    @staticmethod
    def _as(dtype: str, rows: Buffer) -> Buffer:
        count, columns = rows.shape
        return T.view(rows, (count, columns * rows.dtype.bits // T.dtype(dtype).bits), dtype)
