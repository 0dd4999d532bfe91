"""Keeps nvcc from working out the addresses of all a kernel's phases before its outer loop.

It would hold them in registers throughout, and the phase that has none to spare would spill.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Expr

PRELUDE = """
__device__ __forceinline__ uint3 opaque_thread_index() {
  unsigned x;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x));
  __builtin_assume(x < 1024);
  return {x, 0, 0};
}
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
"""


def stop() -> Expr:
    """Shadows `threadIdx` in the rest of this loop's body with a value that seems to change."""
    return T.call_extern("handle", "const uint3 threadIdx = opaque_thread_index")


def opaque(value: int) -> Expr:
    """Hides a constant from nvcc, which would unroll a loop that ends there."""
    return T.call_extern(T.int32, "opaque", value)
