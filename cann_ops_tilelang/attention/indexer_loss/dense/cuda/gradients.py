"""The gradients, from that of the scores. With `A[t, h, s] = grad_scores[t, s] * [q . k > 0]`:

    U[t, h] = sum_s A[t, h, s] * k[s]     grad_q = weights * U     grad_weights = q . U
    grad_k[s] += sum_t sum_h weights[t, h] * A[t, h, s] * q[t, h]

The first holds two heads of a row group and streams its keys. The second holds a tile's keys and
streams the group's heads. Each recomputes the dot products, which is one GEMM more than a joint
pass takes, but leaves every sum with one owner and a fixed order. They share their main loop:

    step n       | sums += A(n - 1) @ rows(n - 1);  dots = held @ rows(n)^T | A(n) from dots |
                 '------------------- this warpgroup's turn ----------------'
"""

import functools
from collections.abc import Callable

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, mma, tiles
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, store_shared_unfenced
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, sum_over_lanes
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.indexer_loss.dense.cuda import head_sums, streams
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.groups import Group
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.head_sums import Heads, own_key
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.plan import THREADS, TILE_KEYS
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.streams import (
    DOTS,
    HELD_STEPS,
    OCTETS,
    STEP_ROWS,
    Ring,
    Stage,
    Stream,
)

PRELUDE = """
#include <cuda_bf16.h>
__device__ __forceinline__ void round_pair(void* pair, float low, float high) {
  *(__nv_bfloat162*)pair = __floats2bfloat162_rn(low, high);
}
__device__ __forceinline__ void keep_where_positive(void* pair, float low, float high) {
  *(unsigned*)pair &= __hgt2_mask(__floats2bfloat162_rn(low, high), __floats2bfloat162_rn(0, 0));
}
"""

_TILE_STEPS = TILE_KEYS // STEP_ROWS
# Tensor cores truncate as they accumulate, and over 262,144 keys that bias outgrows the error from
# BF16. So after this many steps a sum moves to other registers, by an addition that rounds.
_ACCUMULATED_STEPS = 64

# Writes a step's A before the ReLU's gate, as pairs of BF16.
_Ungated = Callable[[Stage, Buffer], None]


@T.macro
def of_queries(
    ring: Ring,
    indexer: Heads,
    grad_scores: Buffer,
    group: Group,
    first_head: Expr,
    scrubs: Expr,
    grad_q: Buffer,
    grad_weights: Buffer,
) -> None:
    """For two heads of a row group, one for each warpgroup."""
    held = T.alloc_local((indexer.dim // 2,), T.bfloat16)
    sums = T.alloc_local((indexer.dim // 2,), T.float32)
    key_panels = streams.panels_of(indexer.k)
    load = functools.partial(_load_keys, indexer, grad_scores, group, first_head)
    stream = Stream(ring, HELD_STEPS + _TILE_STEPS * group.tiles, key_panels + 1, load)
    mma.clear(sums)
    mma.clear(held)
    if group.tiles > 0:
        streams.start(stream)
        recent = T.alloc_local((indexer.dim // 2,), T.float32)
        ungated = functools.partial(_read_grad_scores, key_panels)
        _gated_sums(stream, scrubs, held, ungated, recent, totals=sums)
        _move(recent, sums)

    head, pair = first_head + ring.warpgroup, T.alloc_local((2,), T.float32)
    for half in HALVES:
        i, dot = materialize(ring.own_row(half)), T.alloc_var(T.float32)
        row = materialize(group.first_row + i)
        dot = 0
        for octet in T.unroll(indexer.dim // 8):
            for j in (0, 1):
                dot += held[register(half, octet, j)] * sums[register(half, octet, j)]
        sum_over_lanes(dot, 4)
        if i < group.height and row < grad_q.shape[0] and head < grad_q.shape[1]:
            weight = materialize(indexer.factors[group.index, head, i])
            if tiles.is_first_in_quad():
                grad_weights[row, head] = dot
            for octet in T.unroll(indexer.dim // 8):
                for j in (0, 1):
                    pair[j] = weight * sums[register(half, octet, j)]
                for j in T.vectorized(2):
                    grad_q[row, head, tiles.own_column(octet, j)] = pair[j]


@T.macro
def _load_keys(
    indexer: Heads, grad_scores: Buffer, group: Group, first_head: Expr, step: Expr, stage: Stage
) -> None:
    if step < HELD_STEPS:
        streams.copy_rows(stage, indexer.q, group.first_row, first_head + step)
    else:
        done = step - HELD_STEPS
        streams.copy_rows(stage, indexer.k, group.first_key(0) + done * STEP_ROWS, 0)
        halves = T.view(grad_scores, (grad_scores.shape[0], _TILE_STEPS, STEP_ROWS))
        after_keys = stage.from_panel(streams.panels_of(indexer.k))
        streams.copy_rows(after_keys, halves, group.strip(done >> 1, 0), done & 1)


@T.macro
def _read_grad_scores(panel: int, stage: Stage, pairs: Buffer) -> None:
    mma.ldmatrix_a(stage.ring.own_rows(stage.tile.panel(panel)), pairs)


@T.macro
def of_keys(
    ring: Ring, indexer: Heads, grad_scores: Buffer, group: Group, tile: Expr, scrubs: Expr
) -> Buffer:
    """What a row group adds to the gradient of a tile's keys, for `add_to_keys`."""
    held = T.alloc_local((indexer.dim // 2,), T.bfloat16)
    sums, own = T.alloc_local((indexer.dim // 2,), T.float32), T.alloc_local((DOTS,), T.float32)
    stream = head_sums.key_major_stream(ring, indexer, group, tile)
    streams.start(stream)
    for octet in T.unroll(OCTETS):
        for j in (0, 1):
            i = tiles.own_column(octet, j)
            strip = group.strip(tile, T.min(i, group.height - 1))
            for half in HALVES:
                value = T.float32(grad_scores[strip, own_key(ring, half)])
                own[register(half, octet, j)] = T.Select(i < group.height, value, 0.0)
    _gated_sums(stream, scrubs, held, functools.partial(_weigh_grad_scores, own), sums)
    return sums


@T.macro
def _weigh_grad_scores(grad_scores: Buffer, stage: Stage, pairs: Buffer) -> None:
    for octet in T.unroll(OCTETS):
        weights = streams.own_factors(stage, octet)
        for half in HALVES:
            products = (grad_scores[register(half, octet, j)] * weights[j] for j in (0, 1))
            T.call_extern("handle", "round_pair", _pair(pairs, register(half, octet, 0)), *products)


@T.macro
def add_to_keys(ring: Ring, sums: Buffer, first_key: Expr, grad_k: Buffer) -> None:
    """The CTA has these keys to itself. Atomics only spare it the wait for a load."""
    for half in HALVES:
        key = materialize(first_key + own_key(ring, half))
        if key < grad_k.shape[0]:
            for octet in T.unroll(sums.shape[0] // 4):
                T.atomic_addx2(grad_k[key, tiles.own_column(octet)], sums[register(half, octet, 0)])


@T.macro
def _gated_sums(
    stream: Stream,
    scrubs: Expr,
    held: Buffer,
    ungated: _Ungated,
    sums: Buffer,
    totals: Buffer = None,
) -> None:
    """A stream that may be long has `totals`, which get all but its last steps' sums."""
    ring, dim = stream.ring, 2 * int(held.shape[0])
    dots, gated = T.alloc_local((DOTS,), T.float32), T.alloc_local((DOTS,), T.bfloat16)
    wait = functools.partial(_wait, scrubs, dim)
    mma.clear(sums)
    streams.hold(stream, 0, held, wait)
    first = wait(stream, HELD_STEPS)
    streams.dot_products(stream, HELD_STEPS, first, held, dots)
    _gate(ungated, first, dots, gated)
    for step in T.serial(HELD_STEPS + 1, stream.steps):
        previous, stage = streams.stage_of(stream, step - 1), wait(stream, step)
        streams.take_turn(ring)
        ring.cores.gemm(gated, previous.tile.transpose(), sums, STEP_ROWS, add=True)
        ring.cores.gemm(held, stage.tile, dots, dim)
        streams.pass_turn(ring)
        streams.while_idle(stream, step)
        ring.cores.wait(sums, dots)
        streams.release(stream, step - 1)
        _gate(ungated, stage, dots, gated)
        if totals is not None and step % _ACCUMULATED_STEPS == 0:
            _move(sums, totals)
    last = streams.stage_of(stream, stream.steps - 1)
    ring.cores.gemm(gated, last.tile.transpose(), sums, STEP_ROWS, add=True)
    ring.cores.wait(sums)
    streams.release(stream, stream.steps - 1)


@T.macro
def _move(sums: Buffer, totals: Buffer) -> None:
    for i in T.unroll(sums.shape[0]):
        totals[i] += sums[i]
        sums[i] = 0


@T.macro
def _gate(ungated: _Ungated, stage: Stage, dots: Buffer, gated: Buffer) -> None:
    ungated(stage, gated)
    for i in T.unroll(0, DOTS, 2):
        T.call_extern("handle", "keep_where_positive", _pair(gated, i), dots[i], dots[i + 1])


def _pair(registers: Buffer, first: Expr) -> Expr:
    return T.access_ptr(registers[first], "rw", 2)


@T.macro
def _wait(scrubs: Expr, dim: int, stream: Stream, step: Expr) -> Stage:
    """With `scrubs`, values that are not finite become zeros.

    Padding may hold them, and an A of 0 would not keep them out of the other rows' sums. Where such
    a value counts, it has already made A itself NaN.
    """
    stage = streams.wait(stream, step, unreleased=1)
    if scrubs:
        vectors = T.ceildiv(dim, PANEL) * STEP_ROWS * ROW_LANES
        for element in T.serial(T.get_thread_binding(), vectors * VECTOR, THREADS):
            place = stage.tile.start + element // VECTOR, element % VECTOR
            if not T.isfinite(T.float32(stage.tile.vectors[place])):
                store_shared_unfenced(stage.tile.vectors, place, T.bfloat16(0))
        tiles.fence_and_sync(stream.ring.arch)
    return stage
