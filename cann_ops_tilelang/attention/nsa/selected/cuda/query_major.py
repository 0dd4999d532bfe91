"""The selected branch's forward pass, on the query-major schedule (NSA).

    out[t, h] = softmax_j(scale * q[t, h] . k[j]) v[j]        over the keys j <= t that t picks

A CTA's rows are every head of one group, for as many neighbouring tokens as fit. It visits the
union of those tokens' blocks, and masks the rows that did not pick one. That is never more work
than a CTA for each token would do, and at short lengths it is the work of dense attention.

`nsa/cuda/query_major.py` has the main loop and its pipeline.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import softmax, tiles
from cann_ops_tilelang._cuda.primitives import pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS, STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import query_major
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import Packing, find_query_tile
from cann_ops_tilelang.attention.nsa.cuda.query_tiles import QueryRows
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.selected.cuda.picks import Unrouted
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks, forward_rows
from cann_ops_tilelang.attention.nsa.selected.cuda.union_walk import walk_union


def blocks_forward_program(heads: Heads, blocks: Blocks, arch: str) -> Program:
    """It attends only to the picks that are `Unrouted`, which may be all."""
    tokens, key_rows, columns = T.dynamic("tokens, key_rows, columns")
    count = query_major.cta_rows(forward_rows(heads.group), arch)
    tile = count // heads.group

    @T.prim_func
    def nsa_blocks_forward(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        sequences: T.Tensor((FIELDS, columns), T.int32),
        block_indices: T.Tensor((heads.kv, tokens, blocks.topk), T.int32),
        first_tiles: T.int32,
        reach: T.int32,
        first_positions: T.int32,
        scale: T.float32,
        out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        statistics: T.Tensor((tokens, heads.query, STATISTICS), T.float32),
    ) -> None:
        packing = Packing(sequences, tokens, Band())
        unrouted = Unrouted(first_tiles, reach, first_positions)
        with T.Kernel(packing.max_tiles(tile), heads.kv, threads=2 * count) as (cta, kv_head):
            held = query_major.allocate(heads, count, blocks.tile_keys)
            pdl_wait(arch)
            queries = find_query_tile(packing, cta, tile)
            if queries.tokens > 0:
                rows = QueryRows(queries, heads, kv_head, count)
                tiles.fetch(q, rows.locate, held.q, 0, rows.threads)
                walk = walk_union(
                    block_indices, blocks, unrouted.includes, kv_head, queries, heads, count
                )
                state = query_major.attend(held, rows, walk, k, v, scale, softmax.update, arch)
                query_major.store(held, rows, state, out, statistics)

    return nsa_blocks_forward
