"""The first half of the backward pass: a CTA has one query, and a group of its heads.

For each tile of keys, four warps compute the scores again, and four the gradients of the
probabilities. Together those give the scores' gradients, the *slopes*, with which all eight add up
the keys. Slopes and probabilities are kept for `key_gradient.py`.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR, l2, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, pinned, store_streaming, sum_over_lanes
from cann_ops_tilelang._cuda.tiles import HALVES
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM, ROPE_DIM
from cann_ops_tilelang.attention.mla.cuda import keys, lists, panels, plan, rows
from cann_ops_tilelang.attention.mla.cuda.keys import ROPE_PANEL, Cache
from cann_ops_tilelang.attention.mla.cuda.lists import Lists
from cann_ops_tilelang.attention.mla.cuda.panels import (
    PANEL,
    ROW_LANES,
    WARP_ROWS,
    Cores,
    Tile,
    register,
)
from cann_ops_tilelang.attention.mla.cuda.plan import WEIGHT_KEYS, Shape

_THREADS = 256
_SCORERS = _THREADS // 2


def weights_parameter(chunk: Expr, heads: Expr) -> Buffer:
    """For each tile of keys, the slopes and then the probabilities."""
    return T.Tensor((chunk, T.dynamic("weight_tiles"), 2, heads, WEIGHT_KEYS), T.bfloat16)


@dataclass(frozen=True)
class _Work:
    shape: Shape
    cache: Cache
    lists: Lists
    query: Expr
    first_head: Expr
    scale: Expr
    warp: Expr

    @property
    def cores(self) -> Cores:
        return Cores(self.shape.heads == 64)

    @property
    def warp_head(self) -> Expr:
        return T.get_thread_binding() // 32 % self.shape.head_blocks * WARP_ROWS

    @property
    def warp_keys(self) -> int:
        """Of four warps, those with the same heads divide a tile's keys."""
        return self.shape.keys * self.shape.head_blocks // 4

    @property
    def warp_key(self) -> Expr:
        return T.get_thread_binding() // 32 % 4 // self.shape.head_blocks * self.warp_keys

    @property
    def parts(self) -> int:
        """Of all eight, they divide the gradient's columns."""
        return _THREADS // 32 // self.shape.head_blocks

    def latent_part(self, tile: Tile) -> Tile:
        return tile.panel(self.warp // self.shape.head_blocks * (ROPE_PANEL // self.parts))

    def rope_part(self, tile: Tile) -> Tile:
        return tile.panel(ROPE_PANEL).within(
            self.warp // self.shape.head_blocks * (ROPE_DIM // self.parts)
        )


@dataclass(frozen=True)
class _Shared:
    q: Tile
    grad_out: Tile
    keys: Tile
    weights: Tile  # a row has the tile's slopes, and then its probabilities
    grads: Buffer  # of the probabilities, on their way to the scorers
    deltas: Buffer
    exists: Buffer

    def stage(self, number: Expr, dim: int) -> Tile:
        return self.keys.panel(number * (dim // PANEL))


def query_gradient_program(group: int, dim: int, arch: str) -> Program:
    shape = plan.backward_shape(group, arch)
    tokens, chunk = T.dynamic("tokens, chunk", T.int64)
    heads = T.dynamic("heads")
    latent_type, rope_type = keys.cache_parameters(quantized=False)

    @T.prim_func
    def mla_query_gradient(
        q: keys.heads_parameter("q", tokens, heads, dim),
        latent: latent_type(),
        rope: rope_type(),
        indices: lists.indices_parameter(tokens),
        offsets: lists.offsets_parameter(),
        offset_words: T.int32,
        grad_out: keys.heads_parameter("grad_out", tokens, heads, LATENT_DIM),
        weights: weights_parameter(chunk, heads),
        lengths: T.Tensor((chunk,), T.int32),
        deltas: T.Tensor((chunk, heads), T.float32),
        out: T.Tensor((tokens, heads, LATENT_DIM), T.bfloat16),
        statistics: rows.statistics_parameter(tokens, heads),
        grad_q: T.Tensor((tokens, heads, dim), T.bfloat16),
        scale: T.float32,
        keeps_weights: T.int32,
        first: T.int32,
        count: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(heads, group), count, threads=_THREADS, prelude=l2.PRELUDE) as (
            block,
            own,
        ):
            softmax.fast_exponentials()
            cache = Cache(latent, rope, dim)
            picks = Lists(indices, offsets, offset_words, cache.slots)
            # The shuffle tells the compiler that it is uniform, as a descriptor must be.
            warp = pinned(T.shfl_sync(T.get_thread_binding() // 32, 0))
            work = _Work(shape, cache, picks, pinned(first + own), block * group, scale, warp)
            shared = _allocate(work)
            keys.fetch_heads(q, (work.query, work.first_head, 0), shared.q, group, dim, _THREADS)
            keys.fetch_heads(
                grad_out,
                (work.query, work.first_head, 0),
                shared.grad_out,
                group,
                LATENT_DIM,
                _THREADS,
            )
            counts = panels.table((1, _THREADS // 32), T.int32)
            steps = lists.count_tiles(picks, work.query, shape.keys, 0, 1, counts, T.sync_threads)
            if block == 0 and T.get_thread_binding() == 0:
                lengths[own] = steps * shape.keys
            _find_deltas(work, shared, out, deltas, own)
            _walk(work, shared, steps, statistics, grad_q, _Kept(weights, own, keeps_weights))

    return mla_query_gradient


@dataclass(frozen=True)
class _Kept:
    weights: Buffer
    query: Expr
    wanted: Expr


@T.macro
def _allocate(work: _Work) -> _Shared:
    shape, dim = work.shape, work.cache.dim
    q, grad_out = panels.allocate(shape.heads, dim), panels.allocate(shape.heads, LATENT_DIM)
    staged = panels.allocate(shape.keys, shape.stages * dim)
    weights = panels.allocate(shape.heads, 2 * shape.keys)
    grads = panels.table((work.warp_keys // 8, _SCORERS, 4), T.float32)
    deltas = panels.table((shape.heads,), T.float32)
    exists = panels.table((shape.stages, shape.keys), T.int32)
    return _Shared(q, grad_out, staged, weights, grads, deltas, exists)


@T.macro
def _find_deltas(work: _Work, shared: _Shared, out: Buffer, deltas: Buffer, own: Expr) -> None:
    """A head's delta is `out . grad_out`: the mean of its probabilities' gradients."""
    values = T.alloc_local((ROPE_PANEL, VECTOR), T.bfloat16)
    grads = T.alloc_local((VECTOR,), T.bfloat16)
    for row in keys.rows_of_thread(work.shape.heads, _THREADS):
        if row < work.shape.heads:
            head, delta = work.first_head + row, T.alloc_var(T.float32)
            for panel in T.unroll(ROPE_PANEL):
                for i in T.vectorized(VECTOR):
                    column = panel * PANEL + keys.row_lane() * VECTOR + i
                    values[panel, i] = out[work.query, T.min(head, out.shape[1] - 1), column]
            # Each thread reads back what it has fetched itself.
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            delta = 0
            for panel in T.unroll(ROPE_PANEL):
                place = shared.grad_out.panel(panel).vector(row, keys.row_lane())
                for i in T.vectorized(VECTOR):
                    grads[i] = shared.grad_out.vectors[place, i]
                for i in T.unroll(VECTOR):
                    delta += T.cast(values[panel, i], T.float32) * T.cast(grads[i], T.float32)
            sum_over_lanes(delta, ROW_LANES)
            if keys.row_lane() == 0:
                shared.deltas[row] = delta
                if head < out.shape[1]:
                    deltas[own, head] = delta


@T.macro
def _walk(
    work: _Work, shared: _Shared, steps: Expr, statistics: Buffer, grad_q: Buffer, kept: _Kept
) -> None:
    shape, cores, dim = work.shape, work.cores, work.cache.dim
    latent = T.alloc_local((LATENT_DIM // work.parts // 2,), T.float32)
    rope = T.alloc_local((ROPE_DIM // work.parts // 2,), T.float32)
    panels.clear(latent)
    panels.clear(rope)
    heads = [
        T.min(work.first_head + work.warp_head + panels.own_row(half), grad_q.shape[1] - 1)
        for half in HALVES
    ]
    origins = [pinned(statistics[rows.ORIGIN, work.query, head]) for head in heads]
    log_totals = [pinned(statistics[rows.LOG_TOTAL, work.query, head]) for head in heads]
    offset, row = (
        lists.offset_of(work.lists, work.query),
        keys.rows_of_thread(shape.keys, _THREADS)[0],
    )
    step, index = T.alloc_var(T.int32), T.alloc_var(T.int32)
    index = work.lists.index(work.query, row)
    # A second stage is filled a step ahead.
    step = 1 - shape.stages
    while step < steps:
        ahead = step + shape.stages - 1
        if shape.stages == 1:
            T.sync_threads()
        else:
            keys.await_fetches(cores)
        if ahead < steps:
            slot = pinned(work.lists.slot(index, offset))
            keys.fetch(work.cache, slot, shared.stage(ahead % shape.stages, dim), row)
            shared.exists[ahead % shape.stages, row] = T.cast(slot >= 0, T.int32)
        index = work.lists.index(work.query, (ahead + 1) * shape.keys + row)
        if shape.stages == 1:
            keys.await_fetches(cores)
        if step >= 0:
            _find_weights(work, shared, step % shape.stages, origins, log_totals)
            tile, slopes = (
                shared.stage(step % shape.stages, dim),
                shared.weights.from_row(work.warp_head),
            )
            cores.multiply(slopes, work.latent_part(tile).transpose(), latent, shape.keys, add=True)
            if dim > LATENT_DIM:
                cores.multiply(slopes, work.rope_part(tile).transpose(), rope, shape.keys, add=True)
            if kept.wanted != 0:
                _keep(work, shared.weights, kept, step)
            cores.finish(latent, rope)
        step += 1

    T.sync_threads()
    staged, head = shared.q.from_row(work.warp_head), work.first_head + work.warp_head
    part = work.warp // shape.head_blocks
    corner = work.query, head, part * (LATENT_DIM // work.parts)
    panels.store(latent, work.latent_part(staged), grad_q, corner)
    if dim > LATENT_DIM:
        corner = work.query, head, LATENT_DIM + part * (ROPE_DIM // work.parts)
        panels.store(rope, work.rope_part(staged), grad_q, corner)


@T.macro
def _find_weights(
    work: _Work, shared: _Shared, stage: Expr, origins: list[Expr], log_totals: list[Expr]
) -> None:
    cores, octets = work.cores, work.warp_keys // 8
    own_keys = shared.stage(stage, work.cache.dim).from_row(work.warp_key)
    corner = shared.weights.from_row(work.warp_head).within(work.warp_key)
    products, grads = T.alloc_local((4 * octets,), T.float32), T.alloc_local((4,), T.float32)
    thread = T.get_thread_binding() % _SCORERS
    if work.warp < _SCORERS // 32:
        cores.multiply(shared.q.from_row(work.warp_head), own_keys, products, work.cache.dim)
        cores.finish(products)
        for octet in T.unroll(octets):
            for i in T.unroll(2):
                exists = shared.exists[stage, work.warp_key + tiles.own_column(octet, i)] != 0
                for half in HALVES:
                    own = register(half, octet, i)
                    exponent = (products[own] - origins[half]) * (work.scale * LOG2_E) - log_totals[
                        half
                    ]
                    products[own] = T.exp2(
                        T.Select(exists, T.min(exponent, 0.0), -softmax.INFINITY)
                    )
        panels.write(corner.within(work.shape.keys), products)
    else:
        cores.multiply(shared.grad_out.from_row(work.warp_head), own_keys, products, LATENT_DIM)
        cores.finish(products)
        for octet in T.unroll(octets):
            for half in HALVES:
                delta = shared.deltas[work.warp_head + panels.own_row(half)]
                for i in T.unroll(2):
                    grads[register(half, 0, i)] = (
                        products[register(half, octet, i)] - delta
                    ) * work.scale
            for i in T.vectorized(4):
                shared.grads[octet, thread, i] = grads[i]
    T.sync_threads()
    if work.warp < _SCORERS // 32:
        for octet in T.unroll(octets):
            for i in T.vectorized(4):
                products[octet * 4 + i] *= shared.grads[octet, thread, i]
        panels.write(corner, products)
    cores.publish()
    T.sync_threads()


@T.macro
def _keep(work: _Work, weights: Tile, kept: _Kept, step: Expr) -> None:
    vector, first_key = T.alloc_local((VECTOR,), T.bfloat16), step * work.shape.keys
    kind, column = keys.row_lane() // (ROW_LANES // 2), keys.row_lane() % (ROW_LANES // 2) * VECTOR
    for row in keys.rows_of_thread(work.shape.heads, _THREADS):
        head = work.first_head + row
        if row < work.shape.heads and head < kept.weights.shape[3]:
            for i in T.vectorized(VECTOR):
                vector[i] = weights.vectors[weights.vector(row, keys.row_lane()), i]
            place = (
                kept.query,
                first_key // WEIGHT_KEYS,
                kind,
                head,
                first_key % WEIGHT_KEYS + column,
            )
            store_streaming(kept.weights, place, vector)
