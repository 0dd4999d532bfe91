"""The selected branch's gradients of keys and values. A CTA has one work item.

    grad_kv_accum[0, j] += scale * sum_i grad_scores[i, j] * q[i]
    grad_kv_accum[1, j] += sum_i P[i, j] * grad_out[i]
    partial_grad_q[i]    = scale * sum_j grad_scores[i, j] * k[j]        if `with_queries`

Here `i` is each query row of the work item, and `j` each key of its tile. Several items may have
the same tile, so the first two are FP32 atomics. `nsa/cuda/key_gradients.py` has the main loop and
its pipeline.
"""

import functools

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES, own, own_column, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.key_gradients import (
    HeldKeys,
    QueryTensors,
    accumulate,
    hold_keys,
)
from cann_ops_tilelang.attention.nsa.cuda.packing import locate_keys
from cann_ops_tilelang.attention.nsa.cuda.query_stream import QueryStream
from cann_ops_tilelang.attention.nsa.cuda.row_constants import boost
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS, TILE, WARPGROUP, Heads
from cann_ops_tilelang.attention.nsa.selected.cuda import partials
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks
from cann_ops_tilelang.attention.nsa.selected.cuda.work_items import (
    Chunk,
    WorkItem,
    await_turn,
    pass_turn,
    read_tokens,
    take_work_item,
)


def blocks_key_gradients_program(heads: Heads, blocks: Blocks, arch: str) -> Program:
    """If `deterministic`, the work items of a tile add their results in a fixed order.

    `row_constants` starts at the query head `first_constant_head`.
    """
    tokens, constant_heads, accum_heads, partial_rows = T.dynamic(
        "tokens, constant_heads, accum_heads, partial_rows"
    )
    list_rows, list_words, work_items, route_rows = T.dynamic(
        "list_rows, list_words, work_items, route_rows"
    )

    @T.prim_func
    def nsa_blocks_key_gradients(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        grad_out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        row_constants: T.Tensor((tokens, constant_heads, ROW_CONSTANTS), T.float32),
        first_constant_head: T.int32,
        scale: T.float32,
        first_head: T.int32,
        first_token: T.int32,
        chunk_tokens: T.int32,
        item_tokens: T.int32,
        head_tiles: T.int32,
        lists: T.Tensor((list_rows, list_words), T.int32),
        queue: T.Tensor((work_items, 4), T.int32),
        routes: T.Tensor((route_rows, blocks.picks), T.int32),
        deterministic: T.int32,
        with_queries: T.int32,
        partial_grad_q: T.Tensor((partial_rows, heads.group * heads.dim), heads.dtype),
        grad_kv_accum: T.Tensor((2, tokens, accum_heads, heads.dim), T.float32),
    ) -> None:
        chunk = Chunk(
            first_head, first_token, chunk_tokens, item_tokens, head_tiles, lists, queue, routes
        )
        with T.Kernel(work_items, threads=WARPGROUP) as cta:
            if cta < chunk.work_items:
                item = take_work_item(chunk, cta)
                locate = locate_keys(item.first_key, item.keys, item.kv_head)
                keys = hold_keys(k, v, locate, item.keys, item.diagonal, Band(), heads)
                stream = QueryStream(item.token, read_tokens(item), heads.group, item.kv_head)
                after_step = functools.partial(
                    _store_query_gradient,
                    with_queries,
                    keys,
                    item,
                    stream,
                    scale,
                    partial_grad_q,
                    arch,
                )
                queries = QueryTensors(
                    q,
                    grad_out,
                    row_constants,
                    lambda token, head, _: (token, head - first_constant_head),
                )
                accumulate(keys, stream, queries, scale, arch, after_step)

                if deterministic != 0:
                    await_turn(item)
                _add_atomically(keys.grad_k, scale, grad_kv_accum, 0, item)
                _add_atomically(keys.grad_v, 1 / boost(heads.dtype), grad_kv_accum, 1, item)
                if deterministic != 0:
                    pass_turn(item)

    return nsa_blocks_key_gradients


@T.macro
def _store_query_gradient(
    wanted: Expr,
    keys: HeldKeys,
    item: WorkItem,
    stream: QueryStream,
    scale: Expr,
    partial_grad_q: Buffer,
    arch: str,
    grad_scores: Buffer,
    first_row: Expr,
) -> None:
    # This GEMM needs the scores' gradient transposed, which only shared memory offers.
    staged = tiles.operand(1, TILE, TILE, keys.k.dtype)
    grad_q = tiles.accumulator(TILE, int(keys.k.shape[2]))
    if wanted != 0:
        T.copy(grad_scores, staged[0, :, :])
        tiles.fence_and_sync(arch)
        tiles.start_gemm(
            staged[0, :, :], keys.k[0, :, :], grad_q, arch, transpose_A=True, clear_accum=True
        )
        tiles.finish_gemms(arch, grad_q)
        for half in HALVES:
            row = first_row + own_row(half)
            if row < stream.rows:
                partial_row = materialize(item.partial_row(row // stream.group))
                partials.store(grad_q, half, scale, partial_grad_q, partial_row, row % stream.group)


@T.macro
def _add_atomically(
    values: Buffer, factor: Expr, grad_kv_accum: Buffer, which: int, item: WorkItem
) -> None:
    pair = T.alloc_local((2,), T.float32)
    for half in HALVES:
        if own_row(half) < item.keys:
            key = materialize(item.first_key + own_row(half))
            for octet in T.unroll(values.shape[1] // 8):
                for i in T.unroll(2):
                    pair[i] = values[own(half, octet, i)] * factor
                T.atomic_addx2(grad_kv_accum[which, key, item.head, own_column(octet)], pair[0:2])
