"""`mhc_pre`, with or without `mhc_post` before it, in one pass over four BF16 streams:

    r = post * x + comb^T residual, rounded                     (mix, only with `mhc_post`)
    m = weight r / sqrt(mean(r * r) + rms_eps)                  (project)
    x = sum over i of pre[i] * r[i], rounded                    (collapse)
    x = x / sqrt(mean(x * x) + rms_eps) * norm_weight           (normalize)

The weight is as large as 48 tokens, so it must stay on the chip. A cluster divides the channels,
and each CTA keeps its slice of the weight in registers. Tiles of tokens then stream through its
shared memory, and wait there until the cluster has summed their projections.

A warp projects some columns of all the tile's tokens, and does all else for one token. It works on
other tiles while a tile's sums are under way, and meets the CTA's other warps once in each step:

    step          s - 1       s                  s + 1                   s + 2
    tile s        mix         project | send     receive, collapse       receive, normalize
                  |                     `-------->   `------ send its squares ---->
                  `-> new streams                    `-> the slot is refilled     `-> x

`post` and `comb` are not needed in the loop, so all their rounds run together at the end. No
cluster waits for another, and the hardware starts the CTAs of one together.
"""

from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda import clusters, l2, tiles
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
from cann_ops_tilelang.mhc.post.form import Form as PostForm

from ..gates import Gates, inverse_rms, pre_of, store_gates
from ..plan import Cluster, Form
from . import exchange as exchanges
from . import pairs, projection, rows
from . import slots as ring
from .slots import STREAMS

_PRELUDE = clusters.PRELUDE + l2.BULK_PRELUDE + pairs.PRELUDE
_SHARED_BYTES = 225 * 1024  # of 227, less the mbarriers and the alignment
_MOST_STAGES = 6


@dataclass(frozen=True)
class _Walk:
    """A cluster's tiles. All clusters take turns, so that memory is read nearly in order."""

    first: Expr
    stride: Expr
    tile_tokens: int
    place: Expr  # of this warp's token in a tile

    def steps(self, tokens: Expr) -> Expr:
        left = T.ceildiv(tokens, self.tile_tokens) - self.first
        return T.truncdiv(left + self.stride - 1, self.stride)

    def token(self, step: Expr) -> Expr:
        return T.cast((self.first + step * self.stride) * self.tile_tokens + self.place, T.int64)


def one_pass_program(form: Form, mixing: PostForm | None, cluster: Cluster, arch: str) -> Program:
    """The kernel takes None for each tensor that its forms lack."""
    size, width, warps = cluster
    channels, threads, fused = cluster.channels, 32 * warps, mixing is not None
    mixes = mixing is not None and mixing.mixes
    spare = _SHARED_BYTES - exchanges.shared_bytes(size, warps, form.rows) - 4 * width
    stages = min(spare // (4 * warps * ring.slot_words(width, fused)), _MOST_STAGES)
    tokens = T.dynamic("tokens")

    @T.prim_func
    def mhc_one_pass(
        x: T.Tensor((tokens, channels), T.bfloat16),
        residual: T.Tensor((tokens, STREAMS, channels), T.bfloat16),
        post: T.Tensor((tokens, STREAMS), T.float32),
        comb: T.Tensor((tokens, STREAMS, STREAMS), T.float32),
        weight: T.Tensor((form.rows, STREAMS * channels), form.weight_dtype),
        scale: T.Tensor((form.gates,), T.float32),
        bias: T.Tensor((form.rows,), T.float32),
        norm_weight: T.Tensor((channels,), form.norm_dtype or "float32"),
        pre: T.Tensor((tokens, STREAMS), T.float32),
        new_residual: T.Tensor((tokens, STREAMS, channels), T.bfloat16),
        new_x: T.Tensor((tokens, channels), T.bfloat16),
        new_post: T.Tensor((tokens, STREAMS), T.float32),
        new_comb: T.Tensor((tokens, STREAMS, STREAMS), T.float32),
        new_pre: T.Tensor((tokens, STREAMS), T.float32),
        stats: T.Tensor((tokens, form.rows + 1), T.float32),
        cluster_count: T.int32,
        iterations: T.int32,
        eps: T.float32,
        rms_eps: T.float32,
        post_scale: T.float32,
        post_eps: T.float32,
    ) -> None:
        with T.Kernel(
            cluster_count * size, threads=threads, cluster_dims=size, prelude=_PRELUDE
        ) as cta:
            tiles.set_passes()
            thread, lane = T.get_thread_binding(), lane_index()
            rank = cta % size
            # The shuffle tells the compiler that it is uniform, which bulk copies need.
            warp = materialize(T.shfl_sync(warp_index(), 0))
            walk = _Walk(cta // size, cluster_count, warps, warp)
            steps = materialize(walk.steps(tokens))
            slots = ring.allocate(stages, warps, width, fused, warp, rank * width)
            exchange = exchanges.allocate(size, warps, form.rows, warp, rank)
            norm_slice = T.alloc_shared((width,), T.float32)
            sources = ring.Sources(
                residual,
                *((x, post) if fused else (None, None)),
                comb if mixes else None,
                pre if form.given_pre else None,
            )
            # No message may reach a CTA before its mbarriers exist.
            T.cluster_arrive_relaxed()
            if thread < form.rows * STREAMS:
                column = thread % STREAMS * channels + rank * width
                bytes_ = width * weight.dtype.bits // 8
                l2.prefetch_bulk(weight, (thread // STREAMS, column), bytes_)
            pdl_wait(arch)

            early = 1
            if T.shuffle_elect(32):
                for step in T.serial(early):
                    if step < steps:
                        ring.fetch(slots, step, sources, walk.token(step))
            pre_scale, pre_bias = materialize(scale[0]), materialize(bias[lane % STREAMS])
            norm_part = T.alloc_local((2,), norm_weight.dtype)
            if form.has_norm:
                for i in T.vectorized(2):
                    norm_part[i] = norm_weight[rank * width + T.min(thread, width // 2 - 1) * 2 + i]
            held = projection.load_weight(weight, slots)
            if form.has_norm and 2 * thread < width:
                for i in T.vectorized(2):
                    norm_slice[2 * thread + i] = norm_part[i]
            if early < stages and T.shuffle_elect(32):
                for step in T.serial(early, stages):
                    if step < steps:
                        ring.fetch(slots, step, sources, walk.token(step))
            T.cluster_wait()

            own_x = rows.allocate_x(slots, 4)
            x_squares = T.alloc_var(T.float32)
            x_squares = 0
            last_message = steps - (not form.has_norm)
            for step in T.serial(-fused, last_message + 2):
                if step >= 0 and step < steps:
                    if not fused:
                        slots.wait(step)
                    projection.project(slots, slots.stage(step), held, exchange.partials, step & 1)

                if step >= 1:
                    sums = exchanges.receive(exchange, step - 1)
                    count = T.Select(lane % 8 == exchanges.SQUARES, STREAMS * channels, channels)
                    inverses = materialize(inverse_rms(sums, count, rms_eps))
                    inverse = materialize(T.shfl_sync(inverses, exchanges.SQUARES))
                    x_inverse = materialize(T.shfl_sync(inverses, exchanges.X_SQUARES))
                    own_pre = materialize(pre_of(sums * inverse, pre_scale, pre_bias, eps))
                    if form.has_norm and step >= 2:
                        rows.normalize(own_x, x_inverse, norm_slice)
                        rows.store_x(own_x, new_x, walk.token(step - 2), slots.first_channel)
                    if step <= steps:
                        stage = materialize(slots.stage(step - 1))
                        if form.given_pre:
                            weights = rows.load_floats(slots, stage, slots.pre, STREAMS)
                        else:
                            weights = _from_lanes(own_pre)
                        x_squares = rows.collapse(slots, stage, weights, own_x)
                        if not form.has_norm:
                            rows.store_x(own_x, new_x, walk.token(step - 1), slots.first_channel)
                        T.sync_warp()
                        if step - 1 + stages < steps and T.shuffle_elect(32):
                            if fused:
                                T.tma_store_wait(1)
                            ring.fetch(slots, stage, sources, walk.token(step - 1 + stages))
                        if exchange.is_owner:
                            _store_stats(
                                exchange, step - 1, sums, inverse, stats, walk.token(step - 1)
                            )

                if fused and step + 1 < steps:
                    slots.wait(step + 1)
                    rows.mix(slots, slots.stage(step + 1), mixes)
                    ring.store_streams(
                        slots, slots.stage(step + 1), new_residual, walk.token(step + 1)
                    )

                T.sync_threads()
                if step >= 0 and step <= last_message:
                    if form.has_norm:
                        sum_over_lanes(x_squares, 32)
                    exchanges.send(exchange, step, x_squares)

            if rank < warps:
                results = new_pre, new_post, new_comb
                gates = Gates(scale, bias, *results, iterations, eps, post_scale, post_eps)
                for done in T.serial(T.ceildiv(steps, threads)):
                    if done * threads + thread < steps:
                        token = materialize(
                            replace(walk, place=rank).token(done * threads + thread)
                        )
                        if token < tokens:
                            store_gates(gates, token, stats, (token,))
            if fused and T.shuffle_elect(32):
                T.tma_store_wait(0)

    return mhc_one_pass


@T.macro
def _from_lanes(value: Expr) -> Buffer:
    values = T.alloc_local((STREAMS,), T.float32)
    for i in T.unroll(STREAMS):
        values[i] = T.shfl_sync(value, i)
    return values


@T.macro
def _store_stats(
    exchange: exchanges.Exchange, step: Expr, sums: Expr, inverse: Expr, stats: Buffer, token: Expr
) -> None:
    lane, last = lane_index(), int(stats.shape[1]) - 1
    dot = T.alloc_var(T.float32)
    dot = T.Select(lane < STREAMS, sums, T.float32(1))
    if exchange.other_dots > 0 and lane >= STREAMS and lane < last:
        dot = exchanges.other_dot(exchange, step, lane)
    if lane <= last and token < stats.shape[0]:
        stats[token, lane] = dot * inverse
