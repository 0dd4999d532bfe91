"""A scatter-add that gives the same bits in any order, for `torch.use_deterministic_algorithms`.

    sums[row, column] += round(term * 2^k[row])        total = sums[row, column] * 2^-k[row]

The sums are int64, whose addition is associative. Each row has its own scale, so a small row is as
accurate as a large one. That takes three kernels, on the tensors of `new_sums`:

1. One learns what each row will get, by `raise_bound` and `count_terms`. A maximum and an integer
   sum don't depend on the order either.
2. One calls `add` for each term, with its row's `scale_of`.
3. `round_program` turns the sums into floats. A kernel with more to do calls `to_float` itself.

With n terms, the unit of a row is at most n * 2^-59 of its bound, or else 2^-126. So a bound may be
too large by many powers of two before a BF16 result shows it. A row whose bound is NaN or infinite
reads as NaN in every column.
"""

import tilelang.language as T
import torch
from torch import Tensor

from cann_ops_tilelang._cuda.primitives import (
    NAN,
    Buffer,
    Expr,
    lane_index,
    materialize,
    warp_index,
)
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang._jit.programs import Program

# The columns of `bounds`: the bits of an FP32 magnitude, and a number of terms.
_BOUND, _TERMS = 0, 1
# Terms within their bound sum to at most 2^61. The two spare bits allow for a bound that was
# computed with other roundings than the terms.
_SUM_BITS = 61
_FP32_BIAS, _FP32_FRACTION_BITS, _FP32_INFINITY = 127, 23, 0x7F800000
_ROWS_PER_CTA = 8


def new_sums(like: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Zeroed `sums` and `bounds`."""
    return (
        like.new_zeros((rows, columns), dtype=torch.int64),
        like.new_zeros((rows, 2), dtype=torch.int64),
    )


def bounds_parameter(rows: Expr) -> Buffer:
    return T.Tensor((rows, 2), T.int64)


def magnitude(value: Expr) -> Expr:
    """The bits of `abs(value)`, as int32. Unlike a maximum of floats, one of these keeps a NaN."""
    return T.reinterpret(T.cast(value, T.float32), T.int32) & 0x7FFFFFFF


def raise_bound(bounds: Buffer, row: Expr, bound: Expr) -> Expr:
    """`bound` is a `magnitude` that some of the row's terms don't exceed, or NaN if one may be."""
    return _reduce("atomicMax", bounds, (row, _BOUND), bound)


def count_terms(bounds: Buffer, row: Expr, count: Expr) -> Expr:
    """Each column of the row will get at most so many more terms."""
    return _reduce("atomicAdd", bounds, (row, _TERMS), count)


def scale_of(bounds: Buffer, row: Expr) -> Expr:
    return _power_of_two(_exponent(bounds, row))


def add(sums: Buffer, index: Index, scaled_term: Expr) -> Expr:
    """L2 is fastest when a warp adds to whole lines, so give 16 lanes adjacent columns."""
    return _reduce("atomicAdd", sums, index, rounded(scaled_term))


def rounded(scaled_term: Expr) -> Expr:
    """What `add` adds, for a kernel that issues its own atomics."""
    return T.call_extern(T.int64, "(int64_t)__float2ll_rn", scaled_term)


def unit_of(bounds: Buffer, row: Expr) -> Expr:
    """The inverse of `scale_of`, or NaN."""
    is_finite = bounds[row, _BOUND] < _FP32_INFINITY
    return materialize(T.Select(is_finite, _power_of_two(-_exponent(bounds, row)), NAN))


def to_float(total: Expr, unit: Expr) -> Expr:
    return T.cast(total, T.float32) * unit


def round_program(dtype: str = "bfloat16") -> Program:
    """`out` gets the columns of `sums` from `first_column` on, and zeros past their end."""
    rows, (columns, width) = T.dynamic("rows", T.int64), T.dynamic("columns, width")

    @T.prim_func
    def round_fixed_point(
        sums: T.Tensor((rows, columns), T.int64),
        bounds: bounds_parameter(rows),
        out: T.Tensor((rows, width), dtype),
        first_column: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(rows, _ROWS_PER_CTA), threads=32 * _ROWS_PER_CTA) as cta:
            row = materialize(T.cast(cta, T.int64) * _ROWS_PER_CTA + warp_index())
            if row < rows:
                unit = unit_of(bounds, row)
                for column in T.serial(lane_index(), width, 32):
                    source = first_column + column
                    out[row, column] = T.if_then_else(
                        source < columns, to_float(sums[row, source], unit), 0.0
                    )

    return round_fixed_point


def _exponent(bounds: Buffer, row: Expr) -> Expr:
    """The formula's k. Both 2^k and 2^-k are normal numbers."""
    bound_bits = (T.cast(bounds[row, _BOUND], T.int32) >> _FP32_FRACTION_BITS) - _FP32_BIAS + 1
    count_bits = 64 - T.call_extern(T.int32, "__clzll", bounds[row, _TERMS])
    return T.max(T.min(_SUM_BITS - bound_bits - count_bits, _FP32_BIAS - 1), 1 - _FP32_BIAS)


def _power_of_two(exponent: Expr) -> Expr:
    return T.reinterpret((exponent + _FP32_BIAS) << _FP32_FRACTION_BITS, T.float32)


def _reduce(function: str, target: Buffer, index: Index, value: Expr) -> Expr:
    """CUDA adds only unsigned 64-bit integers, which gives the same bits."""
    pointer = T.call_extern("handle", "(unsigned long long*)", T.access_ptr(target[index], "rw", 1))
    return T.call_extern(
        "handle", function, pointer, T.call_extern(T.uint64, "(unsigned long long)", value)
    )
