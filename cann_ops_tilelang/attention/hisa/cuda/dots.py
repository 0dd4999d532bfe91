"""A score, from the GEMM to the sum over heads. Both scorers use it, so they give the same bits.

Keys lie on the GEMM's M axis and heads on N, which keeps the sum over heads within four lanes. A
*slab* is the keys of one GEMM, of which a warp has 16.
"""

from collections.abc import Sequence

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, fold


@T.macro
def start(
    slabs: Sequence[Buffer], queries: Buffer, slot: Expr, dots: Sequence[Buffer], arch: str
) -> None:
    for keys, product in zip(slabs, dots, strict=True):
        tiles.start_dots(keys, queries[slot, :, :], product, arch)


def row_of_lane(lane: Expr) -> tuple[Expr, Expr]:
    """The slab, and the warp's row in it, whose score `sum_heads` leaves with a lane.

    A quad has two rows of each slab's accumulator. The folds give one to each of its lanes.
    """
    quad, slab, half = lane // 4, lane % 4 // 2, lane % 2
    return slab, half * 8 + quad


@T.macro
def sum_heads(dots: Sequence[Buffer], weights: tuple[Expr, ...], heads: int, member: int) -> Expr:
    """The weighted sum of rectified dot products of a step's `member`-th query, a key a thread.

    `weights` is a buffer, and the index of that query's row in it.

    Four lanes share two keys of each slab, and each has two of every eight heads. The order of the
    sum is the same wherever a key lies, so equal keys tie exactly.
    """
    pair = T.alloc_local((2,), T.float32)
    sums = T.alloc_local((len(dots), 2), T.float32)
    quad = T.get_thread_binding() % 4
    for s, key in T.grid(len(dots), 2):
        sums[s, key] = 0
    for octet in T.unroll(heads // 8):
        for i in T.vectorized(2):
            pair[i] = weights[0][(*weights[1:], octet * 8 + quad * 2 + i)]
        for s, product in enumerate(dots):
            for key in T.unroll(2):
                for i in T.unroll(2):
                    # Every thread has its own element in the register of this one.
                    dot = product[key * 8, member * heads + octet * 8 + i]
                    sums[s, key] = T.fma(pair[i], T.max(dot, 0), sums[s, key])
    for s in T.unroll(len(dots)):
        sums[s, 0] = fold(sums[s, 0], sums[s, 1], quad, 1)
    total = fold(sums[0, 0], sums[len(dots) - 1, 0], quad, 2)
    return total
