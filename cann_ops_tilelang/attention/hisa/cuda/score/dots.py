"""A score, from the GEMM to the sum over heads. Both scorers use it, so they give the same bits.

    score(m, n) = k_scale[n] * sum over h of weights[m, h] * relu(q[m, h] . k[n])

The caller multiplies by `k_scale`. Keys lie on the GEMM's M axis and heads on N, which keeps the
sum over heads within a *quad* of four lanes. A *slab* is the keys of one GEMM, of which a warp has
16. A *step* is the 64 heads of one GEMM, and its *members* are the queries that they belong to.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, e4m3, has_fp8, tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    fold,
    lane_index,
    materialize,
    warp_index,
)

# The store is in PTX because TileLang, if it saw one, would put a proxy fence before the next GEMM.
PRELUDE = """
__device__ __forceinline__ unsigned held_address(const void* pointer) {
  // The shuffle changes nothing. Without it, ptxas works the address out again at each use.
  return __shfl_xor_sync(~0u, (unsigned)__cvta_generic_to_shared(pointer), 0);
}
__device__ __forceinline__ void transpose_quad(float* v, unsigned put, unsigned get) {
  asm volatile("st.shared.v4.f32 [%4], {%0, %1, %2, %3}; bar.warp.sync -1;"
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%5]; bar.warp.sync -1;"
      : "+f"(v[0]), "+f"(v[1]), "+f"(v[2]), "+f"(v[3]) : "r"(put), "r"(get));
}
"""


class Exchange(NamedTuple):
    """The addresses in shared memory through which a quad transposes its 4 x 4 partial sums."""

    put: Expr
    get: Expr


def allocate_exchange(threads: int, slabs: int, arch: str) -> Exchange | None:
    """Transposing through shared memory takes 5 instructions where shuffles take 12.

    Only Hopper is sure to have the shared memory to spare. With None, shuffles are used.
    """
    if arch != HOPPER or slabs != 2:
        return None
    vectors = T.alloc_shared((threads, 4), T.float32)
    lane = lane_index()
    put, get = _address(vectors, lane // 4, lane % 4), _address(vectors, lane % 8, lane // 8)
    return Exchange(materialize(put), materialize(get))


def _address(vectors: Buffer, quad: Expr, member: Expr) -> Expr:
    """One member of each quad makes a matrix. They are skewed, so that no access conflicts."""
    vector = warp_index() * 32 + member * 8 + (quad + 2 * member) % 8
    return T.call_extern(T.uint32, "held_address", T.access_ptr(vectors[vector, 0], "r", 4))


@T.macro
def allocate_slab(rows: int, dim: int) -> Buffer:
    """A slab for each team, in registers. Its layout is stated, so that `load_slab` can fill it."""
    slab = T.alloc_fragment((rows, dim), T.float8_e4m3fn)
    layout = T.Fragment((rows, dim), forward_thread_fn=_owner, forward_index_fn=_byte)
    T.annotate_layout({slab: layout})
    return slab


def _owner(row: Expr, column: Expr) -> Expr:
    return row // 16 * 32 + row % 8 * 4 + column % 16 // 4


def _byte(row: Expr, column: Expr) -> Expr:
    return column // 16 * 8 + row % 16 // 8 * 4 + column % 4


@T.macro
def load_slab(slab: Buffer, staged: Buffer, buffer_index: Expr, first_key: Expr) -> None:
    """The warp's 16 keys, by `ldmatrix`. `T.copy` would load them four bytes at a time."""
    matrices = T.alloc_local((16,), T.float8_e4m3fn)
    lane = lane_index()
    for first in tuple(range(0, int(slab.shape[1]), 32)):
        _load_matrices(
            matrices, staged, (buffer_index, first_key + lane % 16, first + lane // 16 * 16)
        )
        for matrix in T.unroll(4):
            for i in T.vectorized(4):
                column = first + matrix // 2 * 16 + lane % 4 * 4 + i
                slab[tiles.own_row(matrix % 2), column] = matrices[matrix * 4 + i]


@T.macro
def load_slabs(slabs: Sequence[Buffer], staged: Buffer) -> None:
    """Await the keys that this warp has fetched for itself, and load them, which frees `staged`."""
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    T.sync_warp()
    for s, slab in enumerate(slabs):
        load_slab(slab, staged, s, warp_index() * 16)
    T.sync_warp()


def _load_matrices(target: Buffer, source: Buffer, index: tiles.Index) -> Expr:
    pointers = T.access_ptr(source[index], "r", 16), T.access_ptr(target[0], "w", 16)
    return T.ptx_ldmatrix(T.bool(False), 4, *pointers)


@T.macro
def start_gemms(
    slabs: Sequence[Buffer], queries: Buffer, buffer_index: Expr, dots: Sequence[Buffer], arch: str
) -> None:
    """Each slab's keys with a buffer's queries, of which there are 8, 16, 32 or 64."""
    if arch == HOPPER:
        for keys, accumulator in zip(slabs, dots, strict=True):
            tiles.start_dots(keys, queries[buffer_index, :, :], accumulator, arch)
    else:
        _gemms_mma_sync(slabs, queries, buffer_index, dots, has_fp8(arch))


@T.macro
def _gemms_mma_sync(
    slabs: Sequence[Buffer], queries: Buffer, buffer_index: Expr, dots: Sequence[Buffer], fp8: bool
) -> None:
    """`T.gemm` would load the queries again for each slab, and needs `fp8` tensor cores.

    Without those, both operands are expanded to FP16 in registers. A lane's four bytes then stand
    for other depths than their own, but for the same ones in both operands.
    """
    octets, lane = int(dots[0].shape[1]) // 8, lane_index()
    a = T.alloc_local((len(slabs), 4, 2, 4), T.float8_e4m3fn)  # [slab, matrix, half, byte]
    b = T.alloc_local((16,), T.float8_e4m3fn)
    sums = T.alloc_local((len(slabs), octets * 4), T.float32)
    for s in T.unroll(len(slabs)):
        for i in T.unroll(octets * 4):
            sums[s, i] = 0
    for first in tuple(range(0, int(queries.shape[2]), 64)):
        for s, slab in enumerate(slabs):
            for matrix in T.unroll(4):
                for half in tiles.HALVES:
                    for i in T.vectorized(4):
                        column = first + matrix * 16 + lane % 4 * 4 + i
                        a[s, matrix, half, i] = slab[tiles.own_row(half), column]
        for octet in T.unroll(octets):
            _load_matrices(b, queries, (buffer_index, octet * 8 + lane % 8, first + lane // 8 * 16))
            (_multiply_fp8 if fp8 else _multiply_expanded)(a, b, sums, octet)
    for s, accumulator in enumerate(dots):
        for octet in T.unroll(octets):
            for half in tiles.HALVES:
                for i in T.unroll(2):
                    dot = sums[s, tiles.register(half, octet, i)]
                    accumulator[tiles.own(half, octet, i)] = dot if fp8 else dot * e4m3.DIVISOR**2


@T.macro
def _multiply_fp8(a: Buffer, b: Buffer, sums: Buffer, octet: Expr) -> None:
    """Add 64 of the depth to an octet of each slab's `sums`."""
    for matrix in (0, 2):
        for s in T.unroll(a.shape[0]):
            _mma("m16n8k32", "e4m3", a, s * 32 + matrix * 8, b, matrix * 4, sums, s, octet)


@T.macro
def _multiply_expanded(a: Buffer, b: Buffer, sums: Buffer, octet: Expr) -> None:
    """The keys are the same for every octet and step, so the compiler expands them only once."""
    a_words, b_words = T.view(a, a.shape[:3], T.uint32), T.view(b, (4,), T.uint32)
    a_pairs, b_pairs = T.alloc_local((4,), T.uint32), T.alloc_local((2,), T.uint32)
    for matrix in T.unroll(4):
        for i, pair in enumerate(e4m3.expand(b_words[matrix])):
            b_pairs[i] = pair
        for s in T.unroll(a.shape[0]):
            for half in T.unroll(2):
                for i, pair in enumerate(e4m3.expand(a_words[s, matrix, half])):
                    a_pairs[i * 2 + half] = pair
            _mma("m16n8k16", "fp16", a_pairs, 0, b_pairs, 0, sums, s, octet)


def _mma(
    shape: str,
    dtype: str,
    a: Buffer,
    a_at: Expr,
    b: Buffer,
    b_at: Expr,
    sums: Buffer,
    slab: Expr,
    octet: Expr,
) -> Expr:
    form = T.float32, shape, "row", "col", dtype, dtype, "fp32"
    sums_at = slab * sums.shape[1] + octet * 4
    return T.ptx_mma(*form, a.data, a_at, b.data, b_at, sums.data, sums_at, T.bool(False))


def row_of_lane(lane: Expr) -> tuple[Expr, Expr]:
    """The slab, and the warp's row in it, whose score `sum_over_quad` leaves with a lane.

    A quad has two rows of each slab's accumulator, and each of its lanes gets one of them.
    """
    quad, slab, half = lane // 4, lane % 4 // 2, lane % 2
    return slab, half * 8 + quad


@T.macro
def weigh_heads(
    sums: Buffer, dots: Sequence[Buffer], weights: tuple[Expr, ...], heads: int, member: int
) -> None:
    """This lane's part of the weighted sum of rectified dot products of a step's `member`-th query.

    `weights` is a buffer, and the index of that query's row in it. `sums` is `[slabs, 2]`.

    Four lanes share two keys of each slab, and each has two of every eight heads. The order of the
    sum is the same wherever a key lies, so equal keys tie exactly.
    """
    pair = T.alloc_local((2,), T.float32)
    quad = T.get_thread_binding() % 4
    for s, key in T.grid(len(dots), 2):
        sums[s, key] = 0
    for octet in T.unroll(heads // 8):
        for i in T.vectorized(2):
            pair[i] = weights[0][(*weights[1:], octet * 8 + quad * 2 + i)]
        for s, accumulator in enumerate(dots):
            for key in T.unroll(2):
                for i in T.unroll(2):
                    # Every thread has its own element in the register of this one.
                    dot = accumulator[key * 8, member * heads + octet * 8 + i]
                    # Twice the ReLU. Hopper adds at twice the rate at which it takes a maximum.
                    sums[s, key] = T.fma(pair[i], dot + T.abs(dot), sums[s, key])


@T.macro
def sum_over_quad(sums: Buffer, exchange: Exchange | None) -> Expr:
    """Completes `weigh_heads`, and leaves each thread with one key's sum.

    It mostly waits for shuffles or shared memory, so it is best called while a GEMM runs.
    """
    slabs, quad = int(sums.shape[0]), T.get_thread_binding() % 4
    if exchange is None:
        for s in T.unroll(slabs):
            sums[s, 0] = fold(sums[s, 0], sums[s, 1], quad, 1)
        sums[0, 0] = fold(sums[0, 0], sums[slabs - 1, 0], quad, 2)
    else:
        T.call_extern("handle", "transpose_quad", T.access_ptr(sums[0, 0], "rw", 4), *exchange)
        sums[0, 0] = (sums[0, 0] + sums[0, 1]) + (sums[1, 0] + sums[1, 1])
    return sums[0, 0] * 0.5
