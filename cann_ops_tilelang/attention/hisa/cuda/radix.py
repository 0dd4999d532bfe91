"""Bit-sliced radix-4 selection, for blocks and for tokens.

A thread transposes a *run* of 32 scores into bit planes: plane `b` holds bit `b` of each. A set of
those scores is then one word, and a pass, which settles two bits of the cut, is three popcounts
summed over the row. There is no histogram, so no input can overflow a bucket or contend for one.

Two sets are tracked: `above`, already known to beat the cut, and `level`, still equal to it.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Buffer,
    Expr,
    bit,
    bits_below,
    highest_bit,
    popcount,
)

# Bits of a word whose index has this bit clear.
_LOW_HALVES = {16: 0x0000FFFF, 8: 0x00FF00FF, 4: 0x0F0F0F0F, 2: 0x33333333, 1: 0x55555555}


def order_key(score: Expr) -> Expr:
    """The bits of `0 - score`, in which -0.0 has become 0.0 and every NaN `0x7FFFFFFF`."""
    return T.reinterpret(T.ieee_sub(T.float32(0), score), T.uint32)


def digit_planes(planes: Buffer, run: int, digit: int) -> tuple[Expr, Expr]:
    """The two planes of a digit, 0 being the first, turned so that a set bit is the better one.

    A positive score has the sign bit of its key set, and gains by magnitude. Any other score
    loses by magnitude, which puts NaN last.
    """
    sign = planes[run, 31]
    high, low = planes[run, 31 - 2 * digit], planes[run, 30 - 2 * digit]
    return sign if digit == 0 else ~(high ^ sign), ~(low ^ sign)


def _exchange(low: Expr, high: Expr, span: int) -> tuple[Expr, Expr]:
    """Swap the upper `span`-bit fields of `low` with the lower ones of `high`."""
    if span >= 8:
        selectors = (0x5410, 0x7632) if span == 16 else (0x6240, 0x7351)
        new_low, new_high = (
            T.call_extern(T.uint32, "__byte_perm", low, high, selector) for selector in selectors
        )
        return new_low, new_high
    mask, shift = T.uint32(_LOW_HALVES[span]), T.uint32(span)
    return _blend(mask, low, high << shift), _blend(mask, low >> shift, high)


def _blend(mask: Expr, where_set: Expr, where_clear: Expr) -> Expr:
    return T.call_extern(T.uint32, "blend_bits", mask, where_set, where_clear)


# Left to itself, nvcc spends two instructions on a blend under a constant mask.
PRELUDE = """
__device__ __forceinline__ unsigned blend_bits(unsigned mask, unsigned set, unsigned clear) {
  unsigned out;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(out) : "r"(set), "r"(clear), "r"(mask));
  return out;
}
__device__ __forceinline__ unsigned rounded_keys(unsigned low, unsigned high) {
  unsigned out;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out) : "r"(high), "r"(low));
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(out) : "r"(0xBF80BF80), "r"(0));
  return out;
}
"""


@T.macro
def _transpose_step(planes: Buffer, run: int, span: int, first: int, count: int) -> None:
    for pair in T.unroll(count // 2):
        index = first + pair // span * 2 * span + pair % span
        low = planes[run, index]
        high = planes[run, index + span]
        planes[run, index], planes[run, index + span] = _exchange(low, high, span)


@T.macro
def gather_bytes(planes: Buffer, run: int) -> None:
    """The first half of the transposition: byte `b` of all 32 keys goes to words `8b` to `8b+7`."""
    for span in (16, 8):
        _transpose_step(planes, run, span, 0, 32)


@T.macro
def slice_byte(planes: Buffer, run: int, byte: int) -> None:
    """The second half, for one byte. A search that ends early never needs the low bytes."""
    for span in (4, 2, 1):
        _transpose_step(planes, run, span, 8 * byte, 8)


@T.macro
def slice_rounded(planes: Buffer, run: int) -> None:
    """From the bits of 32 scores, the upper 16 planes of the keys of their BF16 values."""
    for i in T.unroll(16):
        pair = planes[run, i], planes[run, 16 + i]
        planes[run, 16 + i] = T.call_extern(T.uint32, "rounded_keys", *pair)
    _transpose_step(planes, run, 8, 16, 16)
    for byte in (2, 3):
        slice_byte(planes, run, byte)


@T.macro
def regroup(mask: Expr) -> Expr:
    """Convert a set between slot order and load order, either way.

    In slot order a lane has 32 consecutive scores. For loads to coalesce, 8 lanes share each such
    run instead: in load order, nibble `j` of lane `i` is nibble `i` of lane `j` in slot order.
    """
    result = T.alloc_var(T.uint32)
    result = mask
    for distance in (4, 2, 1):
        other = T.shfl_xor(result, distance)
        result = T.Select(
            T.get_thread_binding() & distance == 0,
            _exchange(result, other, 4 * distance)[0],
            _exchange(other, result, 4 * distance)[1],
        )
    return result


def slot_range(first_slot: Expr, begin: Expr, end: Expr) -> Expr:
    """Which of the 32 slots from `first_slot` lie in `[begin, end)`."""
    return bits_below(end - first_slot) & ~bits_below(begin - first_slot)


@T.macro
def count_digits(counts: Buffer, level: Expr, high: Expr, low: Expr) -> None:
    """Add to `counts[d]` the members of `level` whose digit is greater than `d`."""
    counts[0] += popcount(level & (high | low))
    counts[1] += popcount(level & high)
    counts[2] += popcount(level & high & low)


@T.macro
def settle_digit(counts: Buffer, wanted: T.Ref) -> tuple[Expr, Expr]:
    """The cut's digit as two planes, from the row's counts. What beats it is no longer `wanted`."""
    high = counts[1] >= wanted
    low = T.Select(high, counts[2], counts[0]) >= wanted
    wanted -= T.Select(high, T.Select(low, 0, counts[2]), T.Select(low, counts[1], counts[0]))
    cut_high = T.Select(high, ALL_BITS, T.uint32(0))
    cut_low = T.Select(low, ALL_BITS, T.uint32(0))
    return cut_high, cut_low


@T.macro
def narrow(
    above: T.Ref, level: T.Ref, high: Expr, low: Expr, cut_high: Expr, cut_low: Expr
) -> None:
    for plane, cut in ((high, cut_high), (low, cut_low)):
        above |= level & plane & ~cut
        level &= ~(plane ^ cut)


def tally(above: Expr, level: Expr) -> Expr:
    """Both sets' sizes in one word, so that one scan serves both."""
    return T.cast(popcount(above) << 16 | popcount(level), T.uint32)


def untally(packed: Expr) -> tuple[Expr, Expr]:
    return T.cast(packed >> 16, T.int32), T.cast(packed & 0xFFFF, T.int32)


@T.macro
def emit(
    out: Buffer,
    row: Expr,
    above: Expr,
    level: Expr,
    above_before: Expr,
    level_before: Expr,
    wanted: Expr,
    first_value: Expr,
    unrolled: bool = False,
) -> None:
    """Write one run's picks to their places in the ascending list `out`.

    The picks are `above`, and the row's first `wanted` members of `level`. The `*_before`
    arguments count the members in lower slots. Bit `i` stands for the value `first_value + i`.
    `unrolled` takes more instructions than a loop over the picks, but none waits for another.
    """
    picks = T.alloc_var(T.uint32)
    place = T.alloc_var(T.int32)
    quota = wanted - level_before
    picks = T.Select(quota > 0, level, T.uint32(0))
    while popcount(picks) > T.max(quota, 0):
        picks ^= bit(highest_bit(picks))
    picks |= above
    place = above_before + T.min(level_before, wanted)
    if unrolled:
        for i in T.unroll(32):
            if picks >> i & 1 != 0:
                out[row, place] = first_value + i
                place += 1
    else:
        place += popcount(picks)
        while picks != 0:
            top = highest_bit(picks)
            picks ^= bit(top)
            place -= 1
            out[row, place] = first_value + top
