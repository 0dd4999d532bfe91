"""The TF32 MMA. It takes BF16 and FP16 values exactly, and has the range that gradients need.

    accumulator[16, 8] += a[16, 8] @ b[8, 8]

Lane `4 * quad + member` has the elements below, for `half` and `i` of 0 and 1. Any order of the
depth will do if both operands share it. In this one, `a` lies as the accumulator does.

    operand       element                             register
    a             [quad + 8 * half, 2 * member + i]   2 * i + half
    b             [2 * member + i, quad]              i
    accumulator   [quad + 8 * half, 2 * member + i]   2 * half + i
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr

PRELUDE = """
__device__ __forceinline__ float round_to_tf32(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}
"""


def rounded(value: Expr) -> Expr:
    """In FP32, as an operand. The MMA itself would truncate, which shrinks every sum."""
    if value.dtype != T.float32:
        return T.cast(value, T.float32)
    return T.call_pure_extern(T.float32, "round_to_tf32", value)


def mma(a: Buffer, a_at: Expr, b: Buffer, b_at: Expr, accumulator: Buffer, at: Expr) -> Expr:
    """Each operand is a flat array of registers, and the place of the first to use."""
    form = T.float32, "m16n8k8", "row", "col", "tf32", "tf32", "fp32"
    return T.ptx_mma(*form, a.data, a_at, b.data, b_at, accumulator.data, at, T.bool(False))
