"""Two BF16 values in one word. TileLang's own casts take three instructions to part them."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Expr

PRELUDE = """
__device__ __forceinline__ unsigned round_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
"""

BOTH = (0, 1)


def pack(low: Expr, high: Expr) -> Expr:
    return T.call_extern(T.uint32, "round_pair", low, high)


def unpack(pair: Expr, which: int, dtype: str = "bfloat16") -> Expr:
    if dtype == "float16":
        return T.cast(T.reinterpret(T.cast(pair >> 16 * which, T.uint16), T.float16), T.float32)
    bits = pair & T.uint32(0xFFFF0000) if which else pair << 16
    return T.call_extern(T.float32, "__uint_as_float", bits)
