"""The selected branch's gradient of the queries, on the query-major schedule.

    grad_q[t, h] = scale * sum_j grad_scores[t, h, j] * k[j]    over the keys j <= t that t picks

`nsa/cuda/query_gradient.py` has the main loop and its pipeline.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import materialize
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import Packing, find_query_tile
from cann_ops_tilelang.attention.nsa.cuda.query_gradient import (
    accumulate,
    hold_queries,
    load_own_constants,
)
from cann_ops_tilelang.attention.nsa.cuda.query_tiles import KeyStream, QueryRows, key_stages
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS, TILE, WARPGROUP, Heads
from cann_ops_tilelang.attention.nsa.selected.cuda.picks import Unrouted
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks
from cann_ops_tilelang.attention.nsa.selected.cuda.union_walk import walk_union


def blocks_query_gradient_program(heads: Heads, blocks: Blocks, arch: str) -> Program:
    """It leaves out the tiles that begin within `reach` of their token.

    It serves `chunk_heads` KV heads from `first_head` on. `row_constants` starts at the query head
    `first_constant_head`.
    """
    tokens, constant_heads, columns = T.dynamic("tokens, constant_heads, columns")

    @T.prim_func
    def nsa_blocks_query_gradient(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        grad_out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        row_constants: T.Tensor((tokens, constant_heads, ROW_CONSTANTS), T.float32),
        first_constant_head: T.int32,
        sequences: T.Tensor((FIELDS, columns), T.int32),
        block_indices: T.Tensor((heads.kv, tokens, blocks.topk), T.int32),
        reach: T.int32,
        scale: T.float32,
        grad_q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        first_head: T.int32,
        chunk_heads: T.int32,
    ) -> None:
        packing, unrouted = Packing(sequences, tokens, Band()), Unrouted(reach=reach)
        grid = packing.max_tiles(TILE // heads.group), chunk_heads
        with T.Kernel(*grid, threads=WARPGROUP) as (cta, head):
            kv_head = materialize(first_head + head)
            queries = find_query_tile(packing, cta, TILE // heads.group)
            if queries.tokens > 0:
                rows = QueryRows(queries, heads, kv_head, TILE)
                held = hold_queries(q, grad_out, rows)
                constants = load_own_constants(row_constants, (), rows, first_constant_head)
                walk = walk_union(
                    block_indices, blocks, unrouted.excludes, kv_head, queries, heads, TILE
                )
                keys = KeyStream(rows, walk, k, v, *key_stages(heads, blocks.tile_keys, arch))
                pipeline = tiles.start_pipeline(arch, keys.k, keys.fetch_upcoming)
                T.clear(held.grad_q)
                accumulate(held, keys, pipeline, constants.__getitem__, constants, scale)
                tiles.store(held.grad_q, (scale, scale), held.q, grad_q, rows.locate)

    return nsa_blocks_query_gradient
