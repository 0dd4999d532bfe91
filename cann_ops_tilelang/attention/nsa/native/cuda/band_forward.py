"""The forward pass of the compressed and the sliding branch, and the gated sum after the last.

    out[t, h]       = softmax_j(scale * q[t, h] . k[j]) v[j]        over the keys j in t's band
    gated_sum[t, h] = sum_b gates[t, h, b] * branches[b, t, h]

`nsa/cuda/query_major.py` has the main loop and its pipeline.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import softmax, tiles
from cann_ops_tilelang._cuda.primitives import pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, FIELDS, STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import query_major
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import Packing, find_query_tile
from cann_ops_tilelang.attention.nsa.cuda.query_tiles import QueryRows
from cann_ops_tilelang.attention.nsa.cuda.shapes import TILE, Heads
from cann_ops_tilelang.attention.nsa.native.cuda.band_walk import walk_band
from cann_ops_tilelang.attention.nsa.native.cuda.gated_sum import store_gated_sum


def band_forward_program(heads: Heads, arch: str) -> Program:
    """The sliding branch `is_last`. Only it reads `branches` and `gates`, and writes their sum."""
    tokens, key_rows, columns = T.dynamic("tokens, key_rows, columns")
    count = query_major.cta_rows(2 * TILE, arch)
    tile = count // heads.group

    @T.prim_func
    def nsa_band_forward(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        sequences: T.Tensor((FIELDS, columns), T.int32),
        size: T.int32,
        stride_bits: T.int32,
        window: T.int32,
        scale: T.float32,
        out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        statistics: T.Tensor((tokens, heads.query, STATISTICS), T.float32),
        is_last: T.int32,
        branches: T.Tensor((BRANCHES, tokens, heads.query, heads.dim), heads.dtype),
        gates: T.Tensor((tokens, heads.query, BRANCHES), T.float32),
        gated_sum: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
    ) -> None:
        packing = Packing(sequences, tokens, Band(size, stride_bits, window))
        with T.Kernel(packing.max_tiles(tile), heads.kv, threads=2 * count) as (cta, kv_head):
            held = query_major.allocate(heads, count, TILE)
            pdl_wait(arch)
            queries = find_query_tile(packing, cta, tile)
            if queries.tokens > 0:
                rows = QueryRows(queries, heads, kv_head, count)
                tiles.fetch(q, rows.locate, held.q, 0, rows.threads)
                walk = walk_band(packing.band, queries, heads)
                state = query_major.attend(
                    held, rows, walk, k, v, scale, softmax.update_lazily, arch
                )
                query_major.store(held, rows, state, out, statistics)
                if is_last != 0:
                    store_gated_sum(held.q, rows, branches, gates, gated_sum)

    return nsa_band_forward
