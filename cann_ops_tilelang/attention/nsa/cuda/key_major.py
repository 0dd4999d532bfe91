"""Key-major attention (FSA): a CTA holds a tile of keys, and the queries that chose it stream past.

Every row of every GEMM is needed, whatever the group size. Each partial row has its own softmax
statistics, so no tile's scores can overflow another's. A token's own block is never routed here, so
nothing needs a causal mask.
"""

import functools

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import partials, routing, row_statistics
from cann_ops_tilelang.attention.nsa.cuda.geometry import locate_keys
from cann_ops_tilelang.attention.nsa.cuda.plan import TILE, Blocks, Heads
from cann_ops_tilelang.attention.nsa.cuda.routing import THREADS
from cann_ops_tilelang.attention.nsa.cuda.stream import Stream, fetch_step


def partial_forward_program(heads: Heads, blocks: Blocks, arch: str) -> Program:
    tokens, key_rows, route_slots = T.dynamic("tokens, key_rows, route_slots")
    list_rows, list_words, pieces, route_rows = T.dynamic(
        "list_rows, list_words, pieces, route_rows"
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
        piece_tokens: T.int32,
        head_tiles: T.int32,
        lists: T.Tensor((list_rows, list_words), T.int32),
        queue: T.Tensor((pieces, 4), T.int32),
        routes: T.Tensor((route_rows, blocks.slots), T.int32),
        partial_out: T.Tensor((route_slots, heads.group * heads.dim), heads.dtype),
        partial_statistics: T.Tensor((route_slots, heads.group, STATISTICS), T.float32),
    ) -> None:
        chunk = routing.Chunk(
            first_head, first_token, chunk_tokens, piece_tokens, head_tiles, lists, queue, routes
        )
        with T.Kernel(pieces, threads=THREADS) as cta:
            softmax.fast_exponentials()
            T.annotate_min_blocks_per_sm(3)
            k_tile = tiles.operand(1, blocks.span, heads.dim, heads.dtype)
            v_tile = tiles.operand(1, blocks.span, heads.dim, heads.dtype)
            q_tiles = tiles.operand(tiles.stage_count(arch), TILE, heads.dim, heads.dtype)
            scores, values = (
                tiles.accumulator(TILE, blocks.span),
                tiles.accumulator(TILE, heads.dim),
            )
            probabilities = T.alloc_fragment((TILE, blocks.span), heads.dtype)
            upcoming = T.alloc_local((1,), T.int32)

            if cta < chunk.pieces:
                piece = routing.take_piece(chunk, cta)
                locate = locate_keys(piece.first_key, piece.keys, piece.kv_head)
                tiles.fetch(k, locate, k_tile, 0, THREADS)
                tiles.fetch(v, locate, v_tile, 0, THREADS)
                stream = Stream(
                    piece.token, routing.read_entries(piece), heads.group, piece.kv_head
                )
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
                    softmax.update(state, scores, [(T.int32(0), T.int32(blocks.span))] * 2)
                    T.copy(scores, probabilities)
                    tiles.start_gemm(probabilities, v_tile[0, :, :], values, arch, clear_accum=True)
                    results = [softmax.finish(state, half) for half in HALVES]
                    tiles.finish_gemms(arch, values)
                    for half, row in enumerate(rows):
                        if row < stream.rows:
                            place = materialize(piece.route(row // heads.group)), row % heads.group
                            factor = materialize(results[half].factor)
                            partials.store(values, half, factor, partial_out, *place)
                            if tiles.is_first_in_quad():
                                origin, lse = results[half].origin, results[half].lse
                                row_statistics.store(partial_statistics, place, origin, lse)
                    pipeline.end_step()

    return nsa_partial_forward


@T.macro
def _fetch_queries(
    q: Buffer, q_tiles: Buffer, stream: Stream, upcoming: Buffer, stage: Expr
) -> None:
    if upcoming[0] < stream.rows:
        fetch_step(stream.step_from(upcoming[0]), stage, (q, q_tiles))
