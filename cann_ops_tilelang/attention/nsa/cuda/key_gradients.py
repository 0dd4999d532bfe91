"""The main loop for the gradients of keys and values. It is key-major.

For each step of 64 query rows, with the row constants of `row_constants.py`:

    P^T           = sign * exp2((K Q^T - origin) * scale * log2(e) - lse)
    grad_v       += P^T grad_out
    grad_scores^T = P^T * (V grad_out^T - delta)
    grad_k       += grad_scores^T Q             (the caller multiplies the sum by `scale`)

Keys lie on the M axis of the GEMMs, so P^T and grad_scores^T feed the next GEMM from registers.
K and V stay in shared memory, and the queries pass through two stages, where the GPU has room. On
Hopper, the arithmetic on one GEMM's result overlaps the next GEMM:

    cp.async       | Q, grad_out and row constants of the next step, into the other stage |
    tensor cores   | K Q^T | V grad_out^T | grad_v += ...   | grad_k += ...               |
    CUDA cores     |       | P^T          | grad_scores^T   |                             |
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize
from cann_ops_tilelang._cuda.tiles import HALVES, Index, Locate, own, own_column, own_row
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.query_stream import QueryStream, fetch_step
from cann_ops_tilelang.attention.nsa.cuda.row_constants import DELTA, LSE, ORIGIN, SIGN, boost
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS, TILE, WARPGROUP, Heads


@dataclass(frozen=True)
class HeldKeys:
    """A CTA's tile of keys and values, and the accumulators of their gradients."""

    k: Buffer
    v: Buffer
    grad_k: Buffer
    grad_v: Buffer
    count: Expr
    diagonal: Expr  # the first token that the first key stands for
    band: Band

    def sees(self, token: Expr, key: Expr) -> Expr:
        distance = token - self.diagonal - self.band.last_token(key)
        return (distance >= 0) & (distance <= self.band.window) & (key < self.count)


@dataclass(frozen=True)
class QueryTensors:
    q: Buffer
    grad_out: Buffer
    constants: Buffer
    # A row's index in `constants`, given its token, its head and whether it exists.
    constants_at: Callable[[Expr, Expr, Expr], Index]


@dataclass(frozen=True)
class _Stages:
    q: Buffer
    grad_out: Buffer
    constants: Buffer  # [stages, constants, rows]

    def origin(self, stage: Expr, row: Expr) -> Expr:
        return self.constants[stage, ORIGIN, row]


@T.macro
def hold_keys(
    k: Buffer, v: Buffer, locate: Locate, count: Expr, diagonal: Expr, band: Band, heads: Heads
) -> HeldKeys:
    k_tile = tiles.operand(1, TILE, heads.dim, heads.dtype)
    v_tile = tiles.operand(1, TILE, heads.dim, heads.dtype)
    tiles.fetch(k, locate, k_tile, 0, WARPGROUP)
    tiles.fetch(v, locate, v_tile, 0, WARPGROUP)
    grad_k, grad_v = tiles.accumulator(TILE, heads.dim), tiles.accumulator(TILE, heads.dim)
    return HeldKeys(k_tile, v_tile, grad_k, grad_v, count, diagonal, band)


@T.macro
def accumulate(
    keys: HeldKeys,
    stream: QueryStream,
    queries: QueryTensors,
    scale: Expr,
    arch: str,
    after_step: Callable[[Buffer, Expr], None] | None,
) -> None:
    """Fill `keys.grad_k` and `keys.grad_v`.

    Rows past the stream's end are fetched as zeros, their constants included, and so add nothing.
    `after_step` is given each step's grad_scores^T and its first row.
    """
    softmax.fast_exponentials()
    stages, dim, dtype = tiles.stage_count(arch), int(keys.k.shape[2]), keys.k.dtype
    staged = _Stages(
        tiles.operand(stages, TILE, dim, dtype),
        tiles.operand(stages, TILE, dim, dtype),
        T.alloc_shared((stages, ROW_CONSTANTS, TILE), T.float32),
    )
    scores, grad_scores = tiles.accumulator(TILE, TILE), tiles.accumulator(TILE, TILE)
    probabilities = T.alloc_fragment((TILE, TILE), dtype)
    grad_scores_16 = T.alloc_fragment((TILE, TILE), dtype)
    pair = T.alloc_local((2,), T.float32)
    upcoming = T.alloc_local((1,), T.int32)
    unboost = T.float32(1 / boost(dtype))

    T.clear(keys.grad_k)
    T.clear(keys.grad_v)
    upcoming[0] = 0
    pipeline = tiles.start_pipeline(
        arch, staged.q, functools.partial(_fetch_queries, queries, staged, stream, upcoming)
    )
    while upcoming[0] < stream.rows:
        first_row = materialize(upcoming[0])
        upcoming[0] += TILE
        pipeline.begin_step()
        stage = pipeline.stage
        tiles.start_dots(keys.k[0, :, :], staged.q[stage, :, :], scores, arch)
        tiles.start_dots(keys.v[0, :, :], staged.grad_out[stage, :, :], grad_scores, arch)
        pipeline.behind_gemms()
        has_origin_or_sign = _has_origin_or_sign(staged, stage)
        tiles.finish_gemms(arch, scores, still_running=1)
        if has_origin_or_sign != 0:
            softmax.subtract_from_columns(scores, functools.partial(staged.origin, stage))
        for octet in T.unroll(TILE // 8):
            for i in T.vectorized(2):
                pair[i] = staged.constants[stage, LSE, own_column(octet, i)]
            for half in HALVES:
                for i in T.unroll(2):
                    at = own(half, octet, i)
                    scores[at] = T.exp2(T.fma(scores[at], scale * LOG2_E, -pair[i]))
        if has_origin_or_sign != 0:
            for octet in T.unroll(TILE // 8):
                for i in T.unroll(2):
                    sign = staged.constants[stage, SIGN, own_column(octet, i)]
                    for half in HALVES:
                        scores[own(half, octet, i)] *= sign
        _mask(keys, stream, first_row, scores)
        T.copy(scores, probabilities)
        tiles.start_gemm(probabilities, staged.grad_out[stage, :, :], keys.grad_v, arch)
        tiles.finish_gemms(arch, grad_scores, still_running=1)
        for octet in T.unroll(TILE // 8):
            for i in T.vectorized(2):
                pair[i] = staged.constants[stage, DELTA, own_column(octet, i)]
            for half in HALVES:
                for i in T.unroll(2):
                    at = own(half, octet, i)
                    grad_scores[at] = scores[at] * T.fma(grad_scores[at], unboost, -pair[i])
        T.copy(grad_scores, grad_scores_16)
        tiles.start_gemm(grad_scores_16, staged.q[stage, :, :], keys.grad_k, arch)
        tiles.finish_gemms(arch, keys.grad_v, keys.grad_k)
        if after_step is not None:
            after_step(grad_scores_16, first_row)
        pipeline.end_step()


@T.macro
def _fetch_queries(
    queries: QueryTensors, staged: _Stages, stream: QueryStream, upcoming: Buffer, stage: Expr
) -> None:
    if upcoming[0] < stream.rows:
        locate = stream.step_from(upcoming[0])
        row = T.get_thread_binding() % TILE
        (token, head), exists = locate(row)
        of_constants = queries.constants_at(token, head, exists)
        fetch_step(locate, stage, (queries.q, staged.q), (queries.grad_out, staged.grad_out))
        for i in tuple(range(2)):
            constant = T.get_thread_binding() // TILE * 2 + i
            source = queries.constants, (*of_constants, constant)
            tiles.fetch_elements(*source, staged.constants, (stage, constant, row), 1, exists)


@T.macro
def _has_origin_or_sign(staged: _Stages, stage: Expr) -> Expr:
    """Whether any of the step's rows has an origin or a negative gate. Both are rare."""
    origins, signs = T.alloc_local((2,), T.float32), T.alloc_local((2,), T.float32)
    for held, constant in ((origins, ORIGIN), (signs, SIGN)):
        for i in T.vectorized(2):
            held[i] = staged.constants[stage, constant, lane_index() * 2 + i]
    has_origin = (origins[0] != 0) | (origins[1] != 0)
    return materialize(T.any_sync(has_origin | (T.min(signs[0], signs[1]) < 0)))


@T.macro
def _mask(keys: HeldKeys, stream: QueryStream, first_row: Expr, probabilities: Buffer) -> None:
    """Zero the probabilities of the keys that a token does not see.

    Tokens ascend. So if the first sees the last key, and the last sees the first key, all see all.
    """
    first, last = stream.token(first_row), stream.token(first_row + TILE - 1)
    if not (keys.sees(first, TILE - 1) & keys.sees(last, 0)):
        for octet in T.unroll(TILE // 8):
            for i in T.unroll(2):
                token = materialize(stream.token(first_row + own_column(octet, i)))
                for half in HALVES:
                    if not keys.sees(token, own_row(half)):
                        probabilities[own(half, octet, i)] = 0
