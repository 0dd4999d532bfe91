"""The second pass over the streams. For token `t`, stream `i`, channel `c` and row `j` of `W`:

    normed[t, c]           = sum over i of mix[t, i] * r[t, i, c]
    grad_y[t, c]           = grad_x[t, c] * norm_weight[c] - overlap[t] * normed[t, c]
    grad_residual[t, i, c] = sum over j of grad_product[t, j] * W[j, i, c] - shrink[t] * r[t, i, c]
                             + mix[t, i] * grad_y[t, c] + grad_streams[t, i, c]
    grad_weight[j, i, c]   = sum over t of grad_product[t, j] * r[t, i, c]
    grad_norm_weight[c]    = sum over t of grad_x[t, c] * normed[t, c]

`gates.py` makes each token's factors, and has put the norm's own factor into `mix`. Without the
norm, `grad_y` is `grad_x`.

A CTA has a slice of the channels, and a split of the tokens streams past it in tiles of 16. A warp
has one stream, and keeps its part of `W` and of `grad_weight` in registers throughout. The sums
over `j` and `t` are MMAs with the channels as rows. So the values of `r` that a thread needs as an
operand of the one are also those that it needs beside the accumulator of the other.

    step s     wait -> grad_y -> barrier -> fetch -> MMAs -> stores
               |_____________|                |      |____________|
               a thread's own vector          |      a warp's stream
               of each row                    v
                                    tile s + stages - 1, and the factors of tile s + stages

The factors come a step early, so that a thread needs nothing from the others before the barrier.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, tf32
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    pdl_wait,
    warp_index,
)
from cann_ops_tilelang._jit.programs import Program

from .form import MMA_DEPTH, Factors, Form
from .plan import TILE_TOKENS, WARP_VECTORS, tiling_for
from .stages import Stages, after, allocate, before, fetch_factors, fetch_rows, load, read, store


def project_program(form: Form, arch: str) -> Program:
    streams, rows, dtype, wanted = form.streams, form.rows, form.dtype, form.wanted
    tiling, at = tiling_for(form, arch), Factors.of(form)
    width, depth = tiling.width, tiling.stages
    has_norm = form.has_norm and form.stages_grad_x
    tokens, splits = T.dynamic("tokens"), T.dynamic("splits")
    channels = T.dynamic("vectors") * VECTOR

    @T.prim_func
    def mhc_pre_backward_project(
        residual: T.Tensor((tokens, streams, channels), dtype),
        factors: T.Tensor((tokens, at.length), T.float32),
        weight: T.Tensor((rows, streams, channels), form.weight_dtype),
        norm_weight: T.Tensor((1, channels), form.norm_dtype or T.float32),
        grad_x: T.Tensor((tokens, channels), dtype),
        grad_streams: T.Tensor((tokens, streams, channels), dtype),
        grad_residual: T.Tensor((tokens, streams, channels), dtype),
        weight_parts: T.Tensor((splits, rows, streams, channels), T.float32),
        norm_parts: T.Tensor((splits, channels), T.float32),
        split_count: T.int32,
    ) -> None:
        slices = T.ceildiv(channels, tiling.channels)
        with T.Kernel(slices * split_count, threads=tiling.threads, prelude=tf32.PRELUDE) as cta:
            T.annotate_min_blocks_per_sm(1)
            split = materialize(T.truncdiv(cta, slices))
            stages = allocate(form, tiling, materialize((cta - split * slices) * tiling.vectors))
            warp = _Warp(stages)
            held = T.alloc_local((at.mix // 4 * width,), T.float32)
            grad_held = T.alloc_local((at.mix // 4 * width,), T.float32)
            grad_gains = T.alloc_local((width,), T.float32)
            T.clear(grad_held)
            T.clear(grad_gains)

            # All CTAs go down from the last token together, since `dots` has just left those in L2.
            first_token, stride = T.alloc_var(T.int32), materialize(split_count * TILE_TOKENS)
            first_token = (T.ceildiv(tokens, TILE_TOKENS) - 1 - split) * TILE_TOKENS

            # `gates` has waited for all but its own factors.
            for step in T.unroll(depth - 1):
                ahead = materialize(first_token - step * stride)
                fetch_rows(stages, residual, grad_x, grad_streams, ahead, step)
            if wanted.residual and form.through_weight:
                _hold_weight(warp, weight, held)
            if has_norm:
                vector = materialize(stages.first_vector + stages.own_vector)
                gains = load(norm_weight, (0,), vector, width, vector * width < channels)
            pdl_wait(arch)
            for step in T.unroll(depth):
                fetch_factors(stages, factors, materialize(first_token - step * stride), step)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()

            stage, slot = T.alloc_var(T.int32), T.alloc_var(T.int32)
            stage = 0
            slot = 0
            while first_token >= 0:
                T.ptx_wait_group(depth - 2)
                if has_norm and stages.is_fetcher:
                    _norm_backward(stages, stage, slot, gains, grad_gains)
                T.sync_threads()
                ahead = materialize(first_token - (depth - 1) * stride)
                fetch_rows(stages, residual, grad_x, grad_streams, ahead, before(stage, depth))
                fetch_factors(stages, factors, ahead - stride, before(slot, depth + 1))
                T.ptx_commit_group()
                if warp.has_stream:
                    for first in T.unroll(0, TILE_TOKENS, MMA_DEPTH):
                        total = _multiply(warp, stage, slot, first, held, grad_held)
                        if wanted.residual:
                            _store_tokens(warp, total, grad_residual, first_token + first)
                first_token -= stride
                stage = after(stage, depth)
                slot = after(slot, depth + 1)

            if wanted.weight:
                _store_weight_part(warp, grad_held, weight_parts, split)
            if wanted.norm_weight:
                _store_norm_part(stages, grad_gains, norm_parts, split)

    return mhc_pre_backward_project


@dataclass(frozen=True)
class _Warp:
    """A thread's place in the MMAs. It has one vector, for two of every eight tokens or rows.

    Each two of the vector's channels are the two halves of one MMA.
    """

    stages: Stages

    @property
    def stream(self) -> Expr:
        return warp_index() // self.stages.tiling.groups

    @property
    def has_stream(self) -> Expr:
        """Few streams take fewer warps than the fetching does."""
        tiling, streams = self.stages.tiling, self.stages.form.streams
        return True if tiling.threads == 32 * streams * tiling.groups else self.stream < streams

    @property
    def quad(self) -> Expr:
        return lane_index() // 4

    @property
    def vector(self) -> Expr:
        return warp_index() % self.stages.tiling.groups * WARP_VECTORS + self.quad

    def own(self, first: Expr, i: Expr) -> Expr:
        """One of its two among the eight tokens or rows from `first` on."""
        return first + lane_index() % 4 * 2 + i


def _operand(channel: Expr, i: Expr) -> Expr:
    """The register of an MMA's operand `a`."""
    return channel // 2 * 4 + 2 * i + channel % 2


def _accumulator(channel: Expr, i: Expr) -> Expr:
    return 2 * channel + i


@T.macro
def _hold_weight(warp: _Warp, weight: Buffer, held: Buffer) -> None:
    width, rows = warp.stages.tiling.width, warp.stages.form.rows
    vector = materialize(warp.stages.first_vector + warp.vector)
    for first in tuple(range(0, rows, MMA_DEPTH)):
        for i in T.unroll(2):
            row = warp.own(first, i)
            exists = warp.has_stream and row < rows and vector * width < weight.shape[2]
            values = load(weight, (row, warp.stream), vector, width, exists)
            for c in T.unroll(width):
                held[first // 4 * width + _operand(c, i)] = tf32.rounded(values[c])


@T.macro
def _norm_backward(
    stages: Stages, stage: Expr, slot: Expr, gains: Buffer, grad_gains: Buffer
) -> None:
    """Turn a fetcher's own vector of `grad_x` into `grad_y`."""
    width, at = stages.tiling.width, Factors.of(stages.form)
    own = T.alloc_local((at.length,), T.float32)
    normed = T.alloc_local((width,), T.float32)
    for first in T.unroll(at.mix, at.length, 4):
        for i in T.vectorized(4):
            own[first + i] = stages.factors[slot, stages.own_token, first + i]
    T.clear(normed)
    for stream in T.unroll(stages.form.streams):
        values = read(stages, stages.own_place(stage, stream))
        for c in T.unroll(width):
            normed[c] += own[at.mix + stream] * values[c]
    grads = read(stages, stages.own_place(stage, stages.grad_x))
    for c in T.unroll(width):
        grad_gains[c] += grads[c] * normed[c]
        grads[c] = grads[c] * T.cast(gains[c], T.float32) - own[at.overlap] * normed[c]
    store(grads, stages.rows, stages.own_place(stage, stages.grad_x))


@T.macro
def _multiply(
    warp: _Warp, stage: Expr, slot: Expr, first: Expr, held: Buffer, grad_held: Buffer
) -> Buffer:
    """Add eight tokens to `grad_held`, and return the accumulator of their `grad_residual`."""
    stages, form = warp.stages, warp.stages.form
    width, at, factors = stages.tiling.width, Factors.of(form), stages.factors
    streams = T.alloc_local((2 * width,), T.float32)
    total = T.alloc_local((2 * width,), T.float32)
    pair = T.alloc_local((2,), T.float32)
    for i in T.unroll(2):
        token = warp.own(first, i)
        values = read(stages, stages.place(stage, warp.stream, token, warp.vector))
        shrink = materialize(factors[slot, token, at.shrink])
        for c in T.unroll(width):
            streams[_operand(c, i)] = (
                tf32.rounded(values[c]) if form.dtype == "float32" else values[c]
            )
            total[_accumulator(c, i)] = -shrink * values[c]
        if form.stages_grad_x:
            grad_y = read(stages, stages.place(stage, stages.grad_x, token, warp.vector))
            mix = materialize(factors[slot, token, at.mix + warp.stream])
            for c in T.unroll(width):
                total[_accumulator(c, i)] += mix * grad_y[c]
        if form.given.streams:
            row = stages.grad_streams(warp.stream)
            added = read(stages, stages.place(stage, row, token, warp.vector))
            for c in T.unroll(width):
                total[_accumulator(c, i)] += added[c]

    for first_row in tuple(range(0, form.rows, MMA_DEPTH)):
        registers = first_row // 4 * width
        if form.wanted.residual and form.through_weight:
            for i in T.vectorized(2):
                pair[i] = factors[slot, first + warp.quad, warp.own(first_row, i)]
            for c in T.unroll(0, width, 2):
                tf32.mma(held, registers + 2 * c, pair, 0, total, 2 * c)
        if form.wanted.weight:
            for i in T.unroll(2):
                pair[i] = factors[slot, warp.own(first, i), first_row + warp.quad]
            for c in T.unroll(0, width, 2):
                tf32.mma(streams, 2 * c, pair, 0, grad_held, registers + 2 * c)
    return total


@T.macro
def _store_tokens(warp: _Warp, total: Buffer, grad_residual: Buffer, first: Expr) -> None:
    """Straight from the accumulator. Giving neighbouring lanes one token first was slower."""
    width = warp.stages.tiling.width
    vector = materialize(warp.stages.first_vector + warp.vector)
    values = T.alloc_local((width,), T.float32)
    for i in T.unroll(2):
        token = materialize(warp.own(first, i))
        for c in T.unroll(width):
            values[c] = total[_accumulator(c, i)]
        if token < grad_residual.shape[0] and vector * width < grad_residual.shape[2]:
            store(values, grad_residual, (token, warp.stream), vector)


@T.macro
def _store_weight_part(warp: _Warp, grad_held: Buffer, parts: Buffer, split: Expr) -> None:
    width, rows = warp.stages.tiling.width, warp.stages.form.rows
    vector = materialize(warp.stages.first_vector + warp.vector)
    values = T.alloc_local((width,), T.float32)
    for first in tuple(range(0, rows, MMA_DEPTH)):
        for i in T.unroll(2):
            row = warp.own(first, i)
            for c in T.unroll(width):
                values[c] = grad_held[first // 4 * width + _accumulator(c, i)]
            if warp.has_stream and row < rows and vector * width < parts.shape[3]:
                store(values, parts, (split, row, warp.stream), vector)


@T.macro
def _store_norm_part(stages: Stages, grad_gains: Buffer, parts: Buffer, split: Expr) -> None:
    thread, tiling = T.get_thread_binding(), stages.tiling
    by_token = T.alloc_shared((TILE_TOKENS, tiling.channels), T.float32)
    if stages.is_fetcher:
        store(grad_gains, by_token, (stages.own_token,), stages.own_vector)
    T.sync_threads()
    channel = materialize(stages.first_vector * tiling.width + thread)
    if thread < tiling.channels and channel < parts.shape[1]:
        total = T.alloc_var(T.float32)
        total = 0
        for token in T.unroll(TILE_TOKENS):
            total += by_token[token, thread]
        parts[split, channel] = total
