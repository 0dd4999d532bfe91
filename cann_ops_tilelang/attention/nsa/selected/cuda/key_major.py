"""Key-major attention (FSA): a CTA holds a tile of keys, and loops over the queries that pick it.

    S                        = Q K^T             for 64 query rows and the one tile of keys
    partials[pick]           = softmax(scale * S) V
    partial_statistics[pick] = the origin and the log-sum-exp of that softmax

`combine.py` then adds up each query's partial rows. Every row of every GEMM is needed, whatever the
group size. Each partial row has its own softmax statistics, so no tile's scores can overflow
another's. A token's own block is never routed here, so nothing needs a causal mask.

K and V stay in shared memory. Q passes through two stages, where the GPU has room:

    cp.async       | Q of the next step, into the other stage       |
    tensor cores   | Q K^T |         | P V |                        |
    CUDA cores     |       | softmax |     | store the partial rows |
"""

import functools

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import row_statistics
from cann_ops_tilelang.attention.nsa.cuda.packing import locate_keys
from cann_ops_tilelang.attention.nsa.cuda.query_stream import QueryStream, fetch_step
from cann_ops_tilelang.attention.nsa.cuda.shapes import TILE, WARPGROUP, Heads
from cann_ops_tilelang.attention.nsa.selected.cuda import partials
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks
from cann_ops_tilelang.attention.nsa.selected.cuda.work_items import (
    Chunk,
    read_tokens,
    take_work_item,
)


def partial_forward_program(heads: Heads, blocks: Blocks, arch: str) -> Program:
    tokens, key_rows, partial_rows = T.dynamic("tokens, key_rows, partial_rows")
    list_rows, list_words, work_items, route_rows = T.dynamic(
        "list_rows, list_words, work_items, route_rows"
    )

    @T.prim_func
    def nsa_partial_forward(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        scale: T.float32,
        first_head: T.int32,
        first_token: T.int32,
        chunk_tokens: T.int32,
        item_tokens: T.int32,
        head_tiles: T.int32,
        lists: T.Tensor((list_rows, list_words), T.int32),
        queue: T.Tensor((work_items, 4), T.int32),
        routes: T.Tensor((route_rows, blocks.picks), T.int32),
        partial_out: T.Tensor((partial_rows, heads.group * heads.dim), heads.dtype),
        partial_statistics: T.Tensor((partial_rows, heads.group, STATISTICS), T.float32),
    ) -> None:
        chunk = Chunk(
            first_head, first_token, chunk_tokens, item_tokens, head_tiles, lists, queue, routes
        )
        with T.Kernel(work_items, threads=WARPGROUP) as cta:
            softmax.fast_exponentials()
            T.annotate_min_blocks_per_sm(3)
            k_tile = tiles.operand(1, blocks.tile_keys, heads.dim, heads.dtype)
            v_tile = tiles.operand(1, blocks.tile_keys, heads.dim, heads.dtype)
            q_tiles = tiles.operand(tiles.stage_count(arch), TILE, heads.dim, heads.dtype)
            scores = tiles.accumulator(TILE, blocks.tile_keys)
            values = tiles.accumulator(TILE, heads.dim)
            probabilities = T.alloc_fragment((TILE, blocks.tile_keys), heads.dtype)
            upcoming = T.alloc_local((1,), T.int32)  # the first row of the next step

            if cta < chunk.work_items:
                item = take_work_item(chunk, cta)
                locate = locate_keys(item.first_key, item.keys, item.kv_head)
                tiles.fetch(k, locate, k_tile, 0, WARPGROUP)
                tiles.fetch(v, locate, v_tile, 0, WARPGROUP)
                stream = QueryStream(item.token, read_tokens(item), heads.group, item.kv_head)
                upcoming[0] = 0
                pipeline = tiles.start_pipeline(
                    arch, q_tiles, functools.partial(_fetch_queries, q, q_tiles, stream, upcoming)
                )
                while upcoming[0] < stream.rows:
                    rows = [materialize(upcoming[0] + own_row(half)) for half in HALVES]
                    upcoming[0] += TILE
                    pipeline.begin_step()
                    tiles.start_dots(q_tiles[pipeline.stage, :, :], k_tile[0, :, :], scores, arch)
                    pipeline.behind_gemms()
                    tiles.finish_gemms(arch, scores)
                    state = softmax.start(scale * LOG2_E)
                    softmax.update(state, scores, [(T.int32(0), T.int32(blocks.tile_keys))] * 2)
                    T.copy(scores, probabilities)
                    tiles.start_gemm(probabilities, v_tile[0, :, :], values, arch, clear_accum=True)
                    results = [softmax.finish(state, half) for half in HALVES]
                    tiles.finish_gemms(arch, values)
                    for half, row in enumerate(rows):
                        if row < stream.rows:
                            index = (
                                materialize(item.partial_row(row // heads.group)),
                                row % heads.group,
                            )
                            factor = materialize(results[half].factor)
                            partials.store(values, half, factor, partial_out, *index)
                            if tiles.is_first_in_quad():
                                origin, lse = results[half].origin, results[half].lse
                                row_statistics.store(partial_statistics, index, origin, lse)
                    pipeline.end_step()

    return nsa_partial_forward


@T.macro
def _fetch_queries(
    q: Buffer, q_tiles: Buffer, stream: QueryStream, upcoming: Buffer, stage: Expr
) -> None:
    if upcoming[0] < stream.rows:
        fetch_step(stream.step_from(upcoming[0]), stage, (q, q_tiles))
