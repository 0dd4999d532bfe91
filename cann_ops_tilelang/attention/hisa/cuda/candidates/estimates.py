"""A key's estimate, from the GEMM of the keys with some rows' summed queries.

    estimate(m, n) = bf16(k_scale[n] * (summed[m] . k[n]))

Every kernel has the keys on the GEMM's M axis, and so gets the same bits. A quad of lanes ends with
four consecutive keys, and each of its lanes with two of every eight rows.
"""

from collections.abc import Sequence

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize

PRELUDE = """
__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
  unsigned out;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  return out;
}
"""


@T.macro
def fetch_summed(summed: Buffer, summed_queries: Buffer, first_row: Expr, rows: Expr) -> None:
    """Start to copy some rows' summed queries to shared memory. A thread takes 16 bytes."""
    across, thread = int(summed.shape[2]) // 16, T.get_thread_binding()
    member, column = thread // across, thread % across * 16
    if member < rows:
        source = first_row + member, column
        tiles.fetch_elements(summed_queries, source, summed, (0, member, column), 16, None)
    T.ptx_commit_group()


@T.macro
def quad_scales(scale: Expr) -> list[Expr]:
    """From lane `i`'s scale of key `i`, those of the quad's four keys."""
    return [materialize(T.shfl_sync(scale, key, 4)) for key in range(4)]


def own_member(number: Expr) -> Expr:
    """This thread's `number`-th row of the summed queries."""
    return tiles.own_column(number // 2, number % 2)


def quad_pair(dots: Buffer, scales: Sequence[Expr], slab: int, number: Expr) -> Expr:
    """The estimates of the quad's two keys of a slab for `own_member(number)`, in one word."""
    # Every thread has its own element in the register of this one.
    column = number // 2 * 8 + number % 2
    products = [dots[key * 8, column] * scales[2 * slab + key] for key in range(2)]
    return materialize(T.call_extern(T.uint32, "pack_bf16", *products))
