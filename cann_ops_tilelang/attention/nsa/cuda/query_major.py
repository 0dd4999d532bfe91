"""Query-major attention: a CTA holds neighbouring queries, and the keys that they see stream past.

Its rows are every head of one group, for as many tokens as fit. With blocks, it visits the union
of its tokens' blocks and masks the rows that did not choose one. That is never more work than a
token a CTA would be, and at short lengths it is the work of dense attention.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._cuda.tiles import HALVES, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, FIELDS, STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import row_statistics
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import Packing, find_query_tile
from cann_ops_tilelang.attention.nsa.cuda.query_tiles import KeyStream, QueryRows, key_stages
from cann_ops_tilelang.attention.nsa.cuda.shapes import TILE, Heads
from cann_ops_tilelang.attention.nsa.cuda.walk import DONE
from cann_ops_tilelang.attention.nsa.native.cuda.band_walk import walk_band
from cann_ops_tilelang.attention.nsa.native.cuda.gated_sum import store_gated_sum
from cann_ops_tilelang.attention.nsa.selected.cuda.picks import Unrouted
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks, forward_rows
from cann_ops_tilelang.attention.nsa.selected.cuda.union_walk import walk_union


def forward_program(heads: Heads, blocks: Blocks | None, arch: str) -> Program:
    """Attention to the listed blocks that are `Unrouted`. Without `blocks`, to a band.

    The last band `mixes` its result with the other `branches`.
    """
    tokens, key_rows, columns = T.dynamic("tokens, key_rows, columns")
    rows = min(
        2 * TILE if blocks is None else forward_rows(heads.group), TILE * tiles.stage_count(arch)
    )
    span, topk = (blocks.tile_keys, blocks.topk) if blocks is not None else (TILE, 1)
    update = softmax.update_lazily if blocks is None else softmax.update

    @T.prim_func
    def nsa_forward(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        sequences: T.Tensor((FIELDS, columns), T.int32),
        block_indices: T.Tensor((heads.kv, tokens, topk), T.int32),
        first_tiles: T.int32,
        reach: T.int32,
        first_positions: T.int32,
        size: T.int32,
        stride_bits: T.int32,
        window: T.int32,
        scale: T.float32,
        out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        statistics: T.Tensor((tokens, heads.query, STATISTICS), T.float32),
        mixes: T.int32,
        branches: T.Tensor((BRANCHES, tokens, heads.query, heads.dim), heads.dtype),
        gates: T.Tensor((tokens, heads.query, BRANCHES), T.float32),
        mixed: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
    ) -> None:
        band = Band() if blocks is not None else Band(size, stride_bits, window)
        packing = Packing(sequences, tokens, band)
        unrouted = Unrouted(first_tiles, reach, first_positions)
        grid = packing.max_tiles(rows // heads.group), heads.kv
        name = f"nsa_{'blocks' if blocks is not None else 'band'}_forward"
        with T.Kernel(*grid, threads=2 * rows, name=name) as (cta, kv_head):
            softmax.fast_exponentials()
            T.annotate_min_blocks_per_sm(2)
            q_tile = tiles.operand(1, rows, heads.dim, heads.dtype)
            scores, values = tiles.accumulator(rows, span), tiles.accumulator(rows, heads.dim)
            probabilities = T.alloc_fragment((rows, span), heads.dtype)

            pdl_wait(arch)
            queries = find_query_tile(packing, cta, rows // heads.group)
            if queries.tokens > 0:
                tile = QueryRows(queries, heads, kv_head, rows)
                tiles.fetch(q, tile.locate, q_tile, 0, tile.threads)
                walk = (
                    walk_union(
                        block_indices, blocks, unrouted.includes, kv_head, queries, heads, rows
                    )
                    if blocks is not None
                    else walk_band(band, queries, heads)
                )
                keys = KeyStream(tile, walk, k, v, *key_stages(heads, span, arch))
                pipeline = tiles.start_pipeline(arch, keys.k, keys.fetch_upcoming)
                state = softmax.start(materialize(scale * LOG2_E))
                T.clear(values)
                while keys.walk.upcoming[0] != DONE:
                    keys.walk.advance()
                    pipeline.begin_step()
                    stage = pipeline.stage
                    tiles.start_dots(q_tile[0, :, :], keys.k[stage, :, :], scores, arch)
                    pipeline.behind_gemms()
                    visible = [keys.walk.visible(half) for half in HALVES]
                    tiles.finish_gemms(arch, scores)
                    update(state, scores, visible)
                    softmax.rescale_output(state, values)
                    T.copy(scores, probabilities)
                    tiles.start_gemm(probabilities, keys.v[stage, :, :], values, arch)
                    tiles.finish_gemms(arch, values)
                    pipeline.end_step()

                results = [softmax.finish(state, half) for half in HALVES]
                for half in HALVES:
                    index, exists = tile.locate(own_row(half))
                    if exists & tiles.is_first_in_quad():
                        row = results[half]
                        row_statistics.store(statistics, index, row.origin, row.lse)
                tiles.store(
                    values, (results[0].factor, results[1].factor), q_tile, out, tile.locate
                )
                if blocks is None:  # noqa: SIM102, known when tracing
                    if mixes != 0:
                        store_gated_sum(q_tile, tile, branches, gates, mixed)

    return nsa_forward
