"""Expands E4M3 to FP16 in software, for Ampere, which has no instruction that reads it.

    E4M3   s   e e e e m m m
    FP16   s n e e e e m m m 0 0 0 0 0 0 0    = the E4M3 value / 256

The formats' biases differ by 8, so moving the bits is exact, even for a subnormal. `n` is set only
if all seven bits after it are. That is E4M3's NaN, and `n` makes it one of FP16's.

`cuda_fp8.h` has a fallback too, but it takes a byte at a time, and loops over a subnormal's bits.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr

# What `expand` divides by.
DIVISOR = 256.0


def expand(word: Expr) -> tuple[Expr, Expr]:
    """From a word of four E4M3 values, two words of two FP16 values each, in the same order."""
    top, rest = T.uint32(0x80808080), T.uint32(0x7F7F7F7F)
    one = T.uint32(1)
    # Only a NaN carries into the top bit of its byte.
    flagged = ((word & rest) + T.uint32(0x01010101)) & top | word & rest
    high_bytes = word & top | flagged >> one & rest
    low_bytes = word << T.uint32(7) & top
    return _permute(low_bytes, high_bytes, 0x5140), _permute(low_bytes, high_bytes, 0x7362)


def _permute(first: Expr, second: Expr, selector: int) -> Expr:
    return T.call_extern(T.uint32, "__byte_perm", first, second, selector)


@T.macro
def to_floats(values: Buffer, words: list[Expr]) -> None:
    """The FP32 `values` of some words of E4M3."""
    halves = T.alloc_local(values.shape, T.float16)
    pairs = T.view(halves, (2 * len(words),), T.uint32)
    for number, pair in enumerate([pair for word in words for pair in expand(word)]):
        pairs[number] = pair
    for i in T.vectorized(values.shape[0]):
        halves[i] *= T.float16(DIVISOR)
    for i in T.vectorized(values.shape[0]):
        values[i] = halves[i]
