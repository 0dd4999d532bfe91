"""Finds the threshold of a row's shortlist, and the estimates that pass it.

    sort_key(n) = order(estimate(n)) << 16 | n >> 8     lower is better, and NaN is last
    threshold   = the sort key of the sample of some rank, rounded up to the end of its bin
    shortlist   = the visible n with sort_key(n) <= threshold

The position is part of the sort key, so tied estimates need no case of their own. And as ties go to
the lower position, any shortlist of at least C keys holds all the candidates.

The search is a radix select with a histogram for each byte. It stops as soon as the bin that holds
the wanted rank is small enough, which is after two bytes unless many estimates tie. If the
shortlist then turns out too short or too long, the search is repeated with every key as a sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Buffer,
    Expr,
    lane_index,
    materialize,
    max_over_lanes,
    prefix_sum_over_lanes,
)
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import Sampling

BINS, DIGITS = 256, 4
# A spare bin counts the samples that belong in no other, which is quicker than a branch.
HISTOGRAM_WORDS = BINS + 4
CELL_BITS = 8  # the sort key tells positions apart only by their *cell* of 256
_NAN, _MINUS_INFINITY, _ZERO = 0xFFFF, 0xFF80, 0x8000  # their orders

# `count_unseen` is here because TileLang, if it saw the write, would fence before the next GEMM.
PRELUDE = """
__device__ __forceinline__ unsigned bf16_orders(unsigned pair) {
  unsigned signs;  // In 0 - x, a -0.0 has become 0.0 and every NaN 0x7FFF.
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0xBF80BF80), "r"(0));
  asm("prmt.b32 %0, %1, 0, 0xBB99;" : "=r"(signs) : "r"(pair));
  return pair ^ (signs | 0x80008000);
}
__device__ __forceinline__ unsigned bf16_at_least(unsigned pair, unsigned bounds) {
#if __CUDA_ARCH__ >= 900
  asm("set.ge.u32.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(bounds));
  return pair;
#else
  float bound = __uint_as_float(bounds << 16);
  return (__uint_as_float(pair << 16) >= bound ? 0xFFFF : 0)
      | (__uint_as_float(pair & 0xFFFF0000) >= bound ? 0xFFFF0000 : 0);
#endif
}
__device__ __forceinline__ void count_unseen(const int* bin) { atomicAdd((int*)bin, 1); }
"""


def sample_position(number: Expr, shift: Expr) -> Expr:
    """Its place within the stride varies, so that no period of the keys falls in step with it."""
    jitter = T.cast(T.cast(number, T.uint32) * T.uint32(0x9E3779B1) >> 27, T.int32)
    return (number << shift) + (jitter & (1 << shift) - 1)


def sample_range(begin: Expr, end: Expr, shift: Expr) -> tuple[Expr, Expr]:
    """The samples whose whole stride lies in `[begin, end)`."""
    return begin + (1 << shift) - 1 >> shift, end >> shift


@dataclass(frozen=True)
class Search:
    """One row's, in the registers of each lane that works on the row."""

    threshold: Buffer  # the bytes that are settled, and then ones
    wanted: Buffer  # the rank among the samples that match those bytes, or 0 when the search ends
    slack: Buffer

    @property
    def is_open(self) -> Expr:
        return self.wanted[0] > 0


@T.macro
def allocate_search() -> Search:
    threshold = T.alloc_local((1,), T.uint32)
    wanted = T.alloc_local((1,), T.int32)
    slack = T.alloc_local((1,), T.int32)
    return Search(threshold, wanted, slack)


@T.macro
def start(search: Search, sampling: Sampling, takes_part: Expr = True) -> None:
    search.threshold[0] = ALL_BITS
    search.wanted[0] = T.Select(takes_part, sampling.rank, 0)
    search.slack[0] = sampling.slack


def _low_bits(digit: Expr) -> Expr:
    return T.cast(8 * (DIGITS - 1 - digit), T.uint32)


@T.macro
def count(
    histograms: Buffer,
    row: Expr,
    threshold: Expr,
    digit: Expr,
    pairs: Sequence[Expr],
    position: Expr,
    exists: Expr,
) -> None:
    """Count some samples of one cell, given in pairs, each in the bin of its inverted next byte.

    A sample counts if it matches the settled bytes, and its bit of `exists` is set.
    """
    cell = materialize(T.cast(position >> CELL_BITS, T.uint32))
    for number, pair in enumerate(pairs):
        orders = materialize(T.call_extern(T.uint32, "bf16_orders", pair))
        for half, selector in enumerate((0x5410, 0x7610)):
            sort_key = T.call_extern(T.uint32, "__byte_perm", cell, orders, selector)
            inverted = T.cast(T.min((sort_key ^ threshold) >> _low_bits(digit), BINS), T.int32)
            place = materialize(T.Select(exists & 1 << 2 * number + half != 0, inverted, BINS))
            T.call_extern("handle", "count_unseen", T.access_ptr(histograms[row, place], "r", 1))


@T.macro
def settle(histograms: Buffer, row: Expr, search: Search, digit: Expr, lanes: int) -> None:
    """Settle a byte from the row's complete histogram. Whole warps call this, `lanes` for a row."""
    own = BINS // lanes
    counts = T.alloc_local((own,), T.int32)
    total, passed, found = (T.alloc_var(T.int32) for _ in range(3))
    # The best samples are in the last bin, and go to the first lane.
    first_bin = BINS - own - lane_index() % lanes * own
    for first in T.unroll(0, own, 4):
        for i in T.vectorized(4):
            counts[first + i] = histograms[row, first_bin + first + i]
    total = 0
    for i in T.unroll(own):
        total += counts[i]
    passed = prefix_sum_over_lanes(total, lanes) - total

    # One bin holds the wanted rank. `found` packs its number with what is still wanted from it.
    wanted = materialize(search.wanted[0])
    found = 0
    for i in tuple(reversed(range(own))):
        if passed < wanted and wanted <= passed + counts[i]:
            surplus = passed + counts[i] - wanted
            last = surplus <= search.slack[0] or digit == DIGITS - 1
            found = T.Select(last, 0, wanted - passed) * BINS + first_bin + i
        passed += counts[i]
    max_over_lanes(found, lanes)
    search.threshold[0] ^= T.cast(found % BINS, T.uint32) << _low_bits(digit)
    search.wanted[0] = found // BINS


def _worst_order(search: Search, position: Expr) -> Expr:
    """That of the estimates that pass at this position."""
    beyond = position >> CELL_BITS > T.cast(search.threshold[0] & 0xFFFF, T.int32)
    return materialize(T.cast(search.threshold[0] >> 16, T.int32) - T.cast(beyond, T.int32))


def passes_nan(search: Search, position: Expr) -> Expr:
    """Then every estimate of this position's cell passes, whatever `at_least` says."""
    return _worst_order(search, position) == _NAN


@T.macro
def bound_at(search: Search, position: Expr) -> Expr:
    """The lowest BF16 value that passes in this position's cell, in both halves of a word."""
    worst = _worst_order(search, position)
    # The order next to that of zero stands for no value, and means "above zero".
    bound = T.Select(worst >= _ZERO, T.min(worst, _MINUS_INFINITY), T.max(_ZERO - 1 - worst, 1))
    return materialize(T.cast(bound, T.uint32) * 0x10001)


@T.macro
def at_least(pairs: Sequence[Expr], bounds: Sequence[Expr]) -> Expr:
    """Which of 32 estimates, given as 16 pairs, reach their pair's bound."""
    halves = T.alloc_local((2,), T.uint32)
    halves[0] = 0
    halves[1] = 0
    for number, (pair, bound) in enumerate(zip(pairs, bounds, strict=True)):
        both = T.call_extern(T.uint32, "bf16_at_least", pair, bound)
        halves[number // 8] |= both & T.uint32(0x20001 << number % 8 * 2)
    even = T.call_extern(T.uint32, "__byte_perm", halves[0], halves[1], 0x5410)
    odd = T.call_extern(T.uint32, "__byte_perm", halves[0], halves[1], 0x7632)
    return materialize(even | odd)
