"""Hopper's bulk copies, and messages between the CTAs of a cluster.

Both count their bytes on an mbarrier at their target. So a reader needs only that mbarrier, and no
writer needs a fence, which would wait for all its stores to global memory too.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Expr

PRELUDE = """
__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return (unsigned)__cvta_generic_to_shared(pointer);
}
__device__ __forceinline__ void bulk_load(
    const void* target, const void* source, int bytes, const void* mbarrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];"
      :: "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(mbarrier))
      : "memory");
}
__device__ __forceinline__ unsigned address_in(int rank, const void* pointer) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}
__device__ __forceinline__ void cluster_send(
    int rank, const void* target, const void* mbarrier, float a) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];"
      :: "r"(address_in(rank, target)), "r"(address_in(rank, mbarrier)), "f"(a) : "memory");
}
__device__ __forceinline__ void cluster_send(
    int rank, const void* target, const void* mbarrier, float a, float b, float c, float d) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%2, %3, %4, %5}, [%1];"
      :: "r"(address_in(rank, target)), "r"(address_in(rank, mbarrier)),
         "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}
"""


def bulk_load(target: Expr, source: Expr, size: int, mbarrier: Expr) -> Expr:
    """Start to copy `size` bytes, a multiple of 16. The others name their first elements."""
    pointers = T.access_ptr(target, "w", 1), T.access_ptr(source, "r", 1)
    return T.call_extern("handle", "bulk_load", *pointers, size, T.access_ptr(mbarrier, "rw", 1))


def send(rank: Expr, target: Expr, mbarrier: Expr, *values: Expr) -> Expr:
    """Write one or four FP32 values to where `target` lies in the CTA `rank`'s shared memory."""
    pointers = T.access_ptr(target, "w", len(values)), T.access_ptr(mbarrier, "rw", 1)
    return T.call_extern("handle", "cluster_send", rank, *pointers, *values)
