"""A row's summed query, and a key's estimate.

    summed[m]      = e4m3(s / scale(s)), with s = sum over h of weights[m, h] * q[m, h]
    estimate(m, n) = bf16(k_scale[n] * (summed[m] . k[n]))

Every kernel gets them from here, with the keys on the GEMM's M axis, and so gets the same bits.
"""

from collections.abc import Sequence

import tilelang.language as T

from cann_ops_tilelang._cuda import fp8_rows
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize

_VECTOR = 16

PRELUDE = """
__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
  unsigned out;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  return out;
}
"""


@T.macro
def sum_query(q: Buffer, weights: Buffer, row: Expr) -> tuple[Buffer, Expr, Expr]:
    """A whole warp calls this. Returns 16 values, their first column, and whether to write them.

    A lane sums 16 columns over some of the heads, so several lanes end with the same values.
    """
    heads, across = int(q.shape[1]), int(q.shape[2]) // _VECTOR
    packed = T.alloc_local((_VECTOR,), T.float8_e4m3fn)
    values = T.alloc_local((_VECTOR,), T.float32)
    total = T.alloc_local((_VECTOR,), T.float32)
    absmax = T.alloc_var(T.int32)
    lane = lane_index()
    column = lane % across * _VECTOR
    for i in T.unroll(_VECTOR):
        total[i] = 0
    for sweep in T.unroll(heads * across // 32):
        head = sweep * (32 // across) + lane // across
        weight = weights[row, head]
        for i in T.vectorized(_VECTOR):
            packed[i] = q[row, head, column + i]
        for i in T.vectorized(_VECTOR):
            values[i] = packed[i]
        for i in T.unroll(_VECTOR):
            total[i] = T.fma(values[i], weight, total[i])
    for distance in (4, 8, 16):
        if distance >= across:
            for i in T.unroll(_VECTOR):
                total[i] += T.shfl_xor(total[i], distance)
    absmax = 0
    fp8_rows.raise_absmax(absmax, total)
    fp8_rows.divide(packed, total, fp8_rows.scale_of(absmax, across, 0), 0)
    return packed, column, lane < across


@T.macro
def put(target: Buffer, row: tuple[Expr, ...], column: Expr, packed: Buffer) -> None:
    for i in T.vectorized(_VECTOR):
        target[(*row, column + i)] = packed[i]


@T.macro
def quad_scales(scale: Expr) -> list[Expr]:
    """From lane `i`'s scale of key `i`, those of the four consecutive keys that a quad has."""
    return [materialize(T.shfl_sync(scale, key, 4)) for key in range(4)]


def quad_words(dots: Sequence[Buffer], scales: Sequence[Expr], octet: Expr, i: Expr) -> list[Expr]:
    """The estimates of the quad's four keys for the row `tiles.own_column(octet, i)`, in pairs."""
    # Every thread has its own element in the register of this one.
    products = [dots[key // 2][key % 2 * 8, octet * 8 + i] * scales[key] for key in range(4)]
    return [T.call_extern(T.uint32, "pack_bf16", *products[first : first + 2]) for first in (0, 2)]
