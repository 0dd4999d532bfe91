"""Bit-sliced radix-4 select: the steps that one thread takes.

A radix select finds the *pivot*, which is the k-th best score of a row, a digit at a time.

A thread transposes a *pack* of 32 scores into bit planes: plane `b` holds bit `b` of each. A set of
those scores is then one word, and a pass, which settles two bits of the pivot, is three popcounts
summed over the row. There is no histogram, so no input can overflow a bucket or contend for one.

Two sets are tracked: `greater`, already known to beat the pivot, and `equal`, which match it in
every digit so far.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Buffer,
    Expr,
    bit,
    bits_below,
    highest_bit,
    materialize,
    popcount,
)

# Bits of a word whose index has this bit clear.
_LOW_HALVES = {16: 0x0000FFFF, 8: 0x00FF00FF, 4: 0x0F0F0F0F, 2: 0x33333333, 1: 0x55555555}


def order_key(score: Expr) -> Expr:
    """The bits of `0 - score`, in which -0.0 has become 0.0 and every NaN `0x7FFFFFFF`."""
    return T.reinterpret(T.ieee_sub(T.float32(0), score), T.uint32)


def digit_planes(planes: Buffer, pack: int, digit: int) -> tuple[Expr, Expr]:
    """The two planes of a digit, inverted where needed so that a set bit is the better one.

    Digit 0 is the most significant.

    A positive score has the sign bit of its key set, and gains by magnitude. Any other score
    loses by magnitude, which puts NaN last.
    """
    sign = planes[pack, 31]
    high, low = planes[pack, 31 - 2 * digit], planes[pack, 30 - 2 * digit]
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
def _transpose_step(planes: Buffer, pack: int, span: int, first: int, count: int) -> None:
    for pair in T.unroll(count // 2):
        index = first + pair // span * 2 * span + pair % span
        low = planes[pack, index]
        high = planes[pack, index + span]
        planes[pack, index], planes[pack, index + span] = _exchange(low, high, span)


@T.macro
def gather_bytes(planes: Buffer, pack: int) -> None:
    """The first half of the transposition: byte `b` of all 32 keys goes to words `8b` to `8b+7`."""
    for span in (16, 8):
        _transpose_step(planes, pack, span, 0, 32)


@T.macro
def slice_byte(planes: Buffer, pack: int, byte: int) -> None:
    """The second half, for one byte. A search that ends early never needs the low bytes."""
    for span in (4, 2, 1):
        _transpose_step(planes, pack, span, 8 * byte, 8)


@T.macro
def slice_rounded(planes: Buffer, pack: int) -> None:
    """From the bits of 32 scores, the upper 16 planes of the keys of their BF16 values."""
    for i in T.unroll(16):
        pair = planes[pack, i], planes[pack, 16 + i]
        planes[pack, 16 + i] = T.call_extern(T.uint32, "rounded_keys", *pair)
    _transpose_step(planes, pack, 8, 16, 16)
    for byte in (2, 3):
        slice_byte(planes, pack, byte)


@T.macro
def regroup(mask: Expr, lane_stride: int = 1) -> Expr:
    """Convert a set between column order and load order, either way.

    In column order a lane's pack is 32 consecutive scores. For loads to coalesce, 8 lanes load each
    such pack together: in load order, nibble `j` of lane `i` is nibble `i` of lane `j` in column
    order. With a `lane_stride`, the 8 lanes lie that far apart.
    """
    result = T.alloc_var(T.uint32)
    result = mask
    for distance in (4, 2, 1):
        other = T.shfl_xor(result, distance * lane_stride)
        result = T.Select(
            T.get_thread_binding() & distance * lane_stride == 0,
            _exchange(result, other, 4 * distance)[0],
            _exchange(other, result, 4 * distance)[1],
        )
    return result


def column_range(first_column: Expr, begin: Expr, end: Expr) -> Expr:
    """Which of the 32 columns from `first_column` lie in `[begin, end)`."""
    return bits_below(end - first_column) & ~bits_below(begin - first_column)


@T.macro
def count_digits(counts: Buffer, equal: Expr, high: Expr, low: Expr) -> None:
    """Add to `counts[d]` the members of `equal` whose digit is greater than `d`."""
    counts[0] += popcount(equal & (high | low))
    counts[1] += popcount(equal & high)
    counts[2] += popcount(equal & high & low)


@T.macro
def settle_digit(counts: Buffer, wanted: T.Ref) -> tuple[Expr, Expr]:
    """The pivot's next digit, as two planes, from the whole row's counts.

    `wanted` is the number of picks that must still come from `equal`. It falls by the number of
    scores whose digit is greater than the pivot's.
    """
    high = counts[1] >= wanted
    low = T.Select(high, counts[2], counts[0]) >= wanted
    wanted -= T.Select(high, T.Select(low, 0, counts[2]), T.Select(low, counts[1], counts[0]))
    pivot_high = T.Select(high, ALL_BITS, T.uint32(0))
    pivot_low = T.Select(low, ALL_BITS, T.uint32(0))
    return pivot_high, pivot_low


@T.macro
def narrow(
    greater: T.Ref, equal: T.Ref, high: Expr, low: Expr, pivot_high: Expr, pivot_low: Expr
) -> None:
    """Keep in `equal` the scores with the pivot's digit, and move the better ones to `greater`."""
    for plane, pivot in ((high, pivot_high), (low, pivot_low)):
        greater |= equal & plane & ~pivot
        equal &= ~(plane ^ pivot)


def set_sizes(greater: Expr, equal: Expr) -> Expr:
    """Both sets' sizes in one word, so that one scan serves both."""
    return T.cast(popcount(greater) << 16 | popcount(equal), T.uint32)


def unpack_sizes(packed: Expr) -> tuple[Expr, Expr]:
    return T.cast(packed >> 16, T.int32), T.cast(packed & 0xFFFF, T.int32)


@T.macro
def pop_highest(members: T.Ref) -> Expr:
    top = materialize(highest_bit(members))
    members ^= bit(top)
    return top


@T.macro
def take_picks(picks: T.Ref, greater: Expr, equal: Expr, quota: Expr) -> None:
    """`greater`, and the first `quota` members of `equal`, if that is positive."""
    picks = T.Select(quota > 0, equal, T.uint32(0))
    while popcount(picks) > T.max(quota, 0):
        picks ^= bit(highest_bit(picks))
    picks |= greater


@T.macro
def emit(
    out: Buffer,
    row: Expr,
    greater: Expr,
    equal: Expr,
    greater_before: Expr,
    equal_before: Expr,
    wanted: Expr,
    first_value: Expr,
    unrolled: bool = False,
) -> None:
    """Write one pack's picks to their positions in the ascending list `out[row]`.

    The picks are `greater`, and the row's first `wanted` members of `equal`. The `*_before`
    arguments count the members in lower columns. Bit `i` stands for the value `first_value + i`.
    `unrolled` takes more instructions than a loop over the picks, but none waits for another.
    """
    picks = T.alloc_var(T.uint32)
    position = T.alloc_var(T.int32)
    quota = wanted - equal_before
    take_picks(picks, greater, equal, quota)
    position = greater_before + T.min(equal_before, wanted)
    if unrolled:
        for i in T.unroll(32):
            if picks >> i & 1 != 0:
                out[row, position] = first_value + i
                position += 1
    else:
        position += popcount(picks)
        while picks != 0:
            top = pop_highest(picks)
            position -= 1
            out[row, position] = first_value + top
