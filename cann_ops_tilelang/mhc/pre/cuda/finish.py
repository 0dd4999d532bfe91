"""The second of two passes. For each token, with the sums of `project.py`:

    m = dots / sqrt(squares / (n * C) + rms_eps), and from that the gates
    x = sum over i of pre[i] * residual[i], rounded
    x = x / sqrt(mean(x * x) + rms_eps) * norm_weight

A CTA has one token. Its last warp works out the gates, while the others make `x`. C has no bound
here, so `x` waits for its norm in the result itself.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    pdl_wait,
    sum_over_lanes,
    warp_index,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.post.cuda.vectors import Vectors, load_rows, store_rows

from .gates import Gates, in_registers, inverse_rms, pre_of, store_gates, tree_sum
from .plan import Form

_X_WARPS = 8
_X_THREADS = 32 * _X_WARPS


def finish_program(form: Form, aligned: bool, arch: str) -> Program:
    """The kernel takes None for each tensor that the form lacks. `norm_weight` is one row."""
    streams, rows = form.streams, form.rows
    vectors = Vectors.of(VECTOR // 2 if form.dtype == "float32" else VECTOR, aligned)
    tokens, splits, channels = T.dynamic("tokens"), T.dynamic("splits"), vectors.channels

    @T.prim_func
    def mhc_finish(
        residual: T.Tensor((tokens, streams, channels), form.dtype),
        partials: T.Tensor((tokens, splits, rows + 1), T.float32),
        scale: T.Tensor((form.gates,), T.float32),
        bias: T.Tensor((rows,), T.float32),
        norm_weight: T.Tensor((1, channels), form.norm_dtype or "float32"),
        pre: T.Tensor((tokens, streams), T.float32),
        new_x: T.Tensor((tokens, channels), form.dtype),
        new_post: T.Tensor((tokens, streams), T.float32),
        new_comb: T.Tensor((tokens, streams, streams), T.float32),
        new_pre: T.Tensor((tokens, streams), T.float32),
        stats: T.Tensor((tokens, rows + 1), T.float32),
        iterations: T.int32,
        eps: T.float32,
        rms_eps: T.float32,
        post_scale: T.float32,
        post_eps: T.float32,
    ) -> None:
        with T.Kernel(tokens, threads=_X_THREADS + 32) as cta:
            token, thread = T.cast(cta, T.int64), T.get_thread_binding()
            sums = T.alloc_shared((rows + 1,), T.float32)
            pdl_wait(arch)
            if thread <= rows:
                total = T.alloc_var(T.float32)
                total = 0
                for split in T.serial(splits):
                    total += partials[token, split, thread]
                sums[thread] = total
            T.sync_threads()
            inverse = materialize(inverse_rms(sums[rows], streams * channels, rms_eps))
            if thread <= rows:
                stats[token, thread] = T.Select(thread < rows, sums[thread] * inverse, inverse)

            if thread < _X_THREADS:
                weights = T.alloc_local((streams,), T.float32)
                for i in T.unroll(streams):
                    if form.given_pre:
                        weights[i] = pre[token, i]
                    else:
                        weights[i] = pre_of(sums[i] * inverse, scale[0], bias[i], eps)
                squares = _collapse(vectors, token, residual, weights, new_x)
                if form.has_norm:
                    factor = materialize(inverse_rms(_sum_over_warps(squares), channels, rms_eps))
                    _normalize(vectors, token, factor, norm_weight, new_x)
            elif thread == _X_THREADS:
                results = new_pre, new_post, new_comb
                gates = Gates(scale, bias, *results, iterations, eps, post_scale, post_eps)
                projection = T.alloc_local((rows,), T.float32)
                for row in T.unroll(rows):
                    projection[row] = sums[row] * inverse
                store_gates(in_registers(gates), token, projection)

    return mhc_finish


@T.macro
def _collapse(vectors: Vectors, token: Expr, residual: Buffer, pre: Buffer, x: Buffer) -> Expr:
    """Returns the sum of the squares of this thread's part of `x`."""
    sums = T.alloc_local((1, vectors.width), T.float32)
    squares = T.alloc_var(T.float32)
    squares = 0
    for step in T.serial(T.ceildiv(vectors.count, _X_THREADS)):
        vector = materialize(step * _X_THREADS + T.get_thread_binding())
        if vector < vectors.count:
            values = load_rows(vectors, token, vector, streams=residual)
            for i in T.unroll(vectors.width):
                sums[0, i] = pre[0] * values[0, i]
                for stream in tuple(range(1, int(pre.shape[0]))):
                    sums[0, i] = T.fma(pre[stream], values[stream, i], sums[0, i])
                rounded = T.cast(T.cast(sums[0, i], x.dtype), T.float32)
                squares = T.fma(rounded, rounded, squares)
            store_rows(vectors, token, vector, sums, first=x)
    return squares


@T.macro
def _sum_over_warps(value: Expr) -> Expr:
    by_warp = T.alloc_shared((_X_WARPS,), T.float32)
    total = T.alloc_var(T.float32)
    total = value
    sum_over_lanes(total, 32)
    if lane_index() == 0:
        by_warp[warp_index()] = total
    NamedBarrier(FIRST_FREE_BARRIER, _X_THREADS).sync()
    return tree_sum([by_warp[warp] for warp in range(_X_WARPS)])


@T.macro
def _normalize(vectors: Vectors, token: Expr, factor: Expr, norm_weight: Buffer, x: Buffer) -> None:
    """Each thread reads back only what it wrote itself."""
    for step in T.serial(T.ceildiv(vectors.count, _X_THREADS)):
        vector = materialize(step * _X_THREADS + T.get_thread_binding())
        if vector < vectors.count:
            values = load_rows(vectors, token, vector, first=x)
            weights = load_rows(vectors, 0, vector, first=norm_weight)
            for i in T.unroll(vectors.width):
                values[0, i] = values[0, i] * factor * weights[0, i]
            store_rows(vectors, token, vector, values, first=x)
