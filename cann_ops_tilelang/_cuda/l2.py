"""Tells L2 what a kernel is about to read, and what it will not read again."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, as_pointer
from cann_ops_tilelang._cuda.tiles import Index

PRELUDE = """
__device__ __forceinline__ unsigned long long l2_policy(bool read_once) {
  unsigned long long first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}
__device__ __forceinline__ void l2_fetch(
    const void* target, int further, const void* source, int exists, unsigned long long policy) {
  // The mask changes nothing. Without it, ptxas splits the address over two registers, which
  // together with a policy makes an illegal instruction.
  unsigned address = (unsigned)__cvta_generic_to_shared(target) & 0x7FFFFFF0;
  asm volatile("{.reg .pred zeros; setp.eq.s32 zeros, %2, 0;"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, zeros, %3;}"
      :: "r"(address + further), "l"(source), "r"(exists), "l"(policy));
}
__device__ __forceinline__ void l2_fetch(
    const void* target, int further, const void* source, int exists) {
  asm volatile("{.reg .pred zeros; setp.eq.s32 zeros, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, zeros;}"
      :: "r"((unsigned)__cvta_generic_to_shared(target) + further), "l"(source), "r"(exists));
}
__device__ __forceinline__ void l2_prefetch(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(source));
}
"""
# For Hopper and later.
BULK_PRELUDE = """
__device__ __forceinline__ void l2_prefetch_bulk(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(source), "r"(bytes));
}
"""


def policy(read_once: Expr) -> Expr:
    """What is read once is evicted first, and so does not push out what will be read again."""
    return T.call_extern(T.uint64, "l2_policy", read_once)


def fetch(
    source: Buffer, index: Index, target: Buffer, place: Index, exists: Expr, policy: Expr
) -> Expr:
    """`tiles.fetch_elements` of 16 bytes, under a `policy`."""
    return fetch_from(T.access_ptr(source[index], "r", 16), target, place, exists, policy)


def fetch_from(
    address: Expr, target: Buffer, place: Index, exists: Expr, policy: Expr, further: int = 0
) -> Expr:
    """Its `policy` may be None. It writes `further` bytes past `place`, which costs nothing."""
    flag = 1 if exists is None else T.cast(exists, T.int32)
    copy = T.access_ptr(target[place], "r", 16), further, address, flag
    return T.call_extern("handle", "l2_fetch", *copy, *([] if policy is None else [policy]))


def prefetch(source: Buffer, index: Index) -> Expr:
    return T.call_extern("handle", "l2_prefetch", T.access_ptr(source[index], "r", 1))


def prefetch_at(address: Expr) -> Expr:
    return T.call_extern("handle", "l2_prefetch", as_pointer(address))


def prefetch_bulk(source: Buffer, index: Index, size: int) -> Expr:
    """`size` single bytes, a multiple of 16."""
    return T.call_extern("handle", "l2_prefetch_bulk", T.access_ptr(source[index], "r", size), size)
