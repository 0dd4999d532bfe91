"""Sums over the threads of a CTA, in a fixed order."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, fold


@T.macro
def sum_over_cta(values: Buffer, threads: int) -> Expr:
    """Thread `i` gets the sum of every thread's `values[i]`. Their count is a multiple of 32."""
    thread, count = T.get_thread_binding(), int(values.shape[0])
    by_warp = T.alloc_shared((threads // 32, count), T.float32)
    for first in tuple(range(0, count, 32)):
        # Each round halves the values that a lane holds: 31 shuffles for 32 sums.
        for distance in (16, 8, 4, 2, 1):
            for i in T.unroll(first, first + distance):
                values[i] = fold(values[i], values[i + distance], thread, distance)
        by_warp[thread // 32, first + thread % 32] = values[first]
    T.sync_threads()
    total = T.alloc_var(T.float32)
    total = 0
    if thread < count:
        for warp in T.unroll(threads // 32):
            total += by_warp[warp, thread]
    return total
