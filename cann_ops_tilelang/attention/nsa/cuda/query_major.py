"""Query-major attention: a CTA holds neighbouring queries, and the keys that they see stream past.

Its rows are every head of one group, for as many tokens as fit. With blocks, it visits the union
of its tokens' blocks and masks the rows that did not choose one. That is never more work than a
token a CTA would be, and at short lengths it is the work of dense attention.
"""

from dataclasses import dataclass

import tilelang.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, follow_previous_kernel, pinned
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import HALVES, own, own_row
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS, STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import row_statistics
from cann_ops_tilelang.attention.nsa.cuda.geometry import (
    Band,
    Packing,
    QueryTile,
    find_query_tile,
    locate_keys,
)
from cann_ops_tilelang.attention.nsa.cuda.plan import TILE, Blocks, Heads, forward_rows
from cann_ops_tilelang.attention.nsa.cuda.walks import (
    DONE,
    BandWalk,
    UnionWalk,
    walk_band,
    walk_union,
)


def forward_program(heads: Heads, blocks: Blocks | None, arch: str) -> Program:
    """Attention to the listed blocks, or `only_shared` ones. Without `blocks`, to a band."""
    tokens, key_rows, columns = T.dynamic("tokens, key_rows, columns")
    rows = min(
        2 * TILE if blocks is None else forward_rows(heads.group), TILE * tiles.stage_count(arch)
    )
    span, topk = (blocks.span, blocks.topk) if blocks is not None else (TILE, 1)
    update = softmax.update_lazily if blocks is None else softmax.update

    @T.prim_func
    def nsa_forward(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        sequences: T.Tensor((FIELDS, columns), T.int32),
        block_indices: T.Tensor((heads.kv, tokens, topk), T.int32),
        only_shared: T.int32,
        size: T.int32,
        stride_bits: T.int32,
        window: T.int32,
        scale: T.float32,
        out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        statistics: T.Tensor((tokens, heads.query, STATISTICS), T.float32),
    ) -> None:
        band = Band() if blocks is not None else Band(size, stride_bits, window)
        packing = Packing(sequences, tokens, band)
        grid = packing.slots(rows // heads.group), heads.kv
        name = f"nsa_{'blocks' if blocks is not None else 'band'}_forward"
        with T.Kernel(*grid, threads=2 * rows, name=name) as (cta, kv_head):
            softmax.fast_exponentials()
            T.annotate_min_blocks_per_sm(2)
            q_tile = tiles.operand(1, rows, heads.dim, heads.dtype)
            scores, values = tiles.accumulator(rows, span), tiles.accumulator(rows, heads.dim)
            probabilities = T.alloc_fragment((rows, span), heads.dtype)

            follow_previous_kernel(arch)
            queries = find_query_tile(packing, cta, rows // heads.group)
            if queries.tokens > 0:
                tile = _Rows(queries, heads, kv_head, rows)
                tiles.fetch(q, tile.locate, q_tile, 0, tile.threads)
                keys = _open_keys(tile, k, v, block_indices, blocks, only_shared, band, arch)
                pipeline = tiles.start_pipeline(arch, keys.k, keys.fetch_upcoming)
                state = softmax.start(pinned(scale * LOG2_E))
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
                    softmax.rescale(state, values)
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

    return nsa_forward


def query_gradient_program(heads: Heads, blocks: Blocks | None, arch: str) -> Program:
    """Built for blocks, it writes `grad_q`. Built for a band, it adds to it."""
    tokens, key_rows, columns = T.dynamic("tokens, key_rows, columns")
    rows = TILE
    span, topk = (blocks.span, blocks.topk) if blocks is not None else (TILE, 1)

    @T.prim_func
    def nsa_query_gradient(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        grad_out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        statistics: T.Tensor((tokens, heads.query, STATISTICS), T.float32),
        delta: T.Tensor((tokens, heads.query), T.float32),
        sequences: T.Tensor((FIELDS, columns), T.int32),
        block_indices: T.Tensor((heads.kv, tokens, topk), T.int32),
        size: T.int32,
        stride_bits: T.int32,
        window: T.int32,
        scale: T.float32,
        grad_q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
    ) -> None:
        band = Band() if blocks is not None else Band(size, stride_bits, window)
        packing = Packing(sequences, tokens, band)
        grid = packing.slots(rows // heads.group), heads.kv
        name = f"nsa_{'blocks' if blocks is not None else 'band'}_query_gradient"
        with T.Kernel(*grid, threads=2 * rows, name=name) as (cta, kv_head):
            softmax.fast_exponentials()
            q_tile = tiles.operand(1, rows, heads.dim, heads.dtype)
            grad_out_tile = tiles.operand(1, rows, heads.dim, heads.dtype)
            scores, grad_scores = tiles.accumulator(rows, span), tiles.accumulator(rows, span)
            narrow_grad_scores = T.alloc_fragment((rows, span), heads.dtype)
            total = tiles.accumulator(rows, heads.dim)
            origins, lse, row_delta = (T.alloc_local((2,), T.float32) for _ in range(3))

            queries = find_query_tile(packing, cta, rows // heads.group)
            if queries.tokens > 0:
                tile = _Rows(queries, heads, kv_head, rows)
                tiles.fetch(q, tile.locate, q_tile, 0, tile.threads)
                tiles.fetch(grad_out, tile.locate, grad_out_tile, 0, tile.threads)
                for half in HALVES:
                    index, exists = tile.locate(own_row(half))
                    origins[half], lse[half] = row_statistics.load(statistics, index, exists, 0.0)
                    row_delta[half] = T.if_then_else(exists, delta[index], 0.0)
                has_origins = pinned(T.any_sync((origins[0] != 0) | (origins[1] != 0)))
                keys = _open_keys(tile, k, v, block_indices, blocks, T.int32(0), band, arch)
                pipeline = tiles.start_pipeline(arch, keys.k, keys.fetch_upcoming)
                T.clear(total)
                while keys.walk.upcoming[0] != DONE:
                    keys.walk.advance()
                    pipeline.begin_step()
                    stage = pipeline.stage
                    tiles.start_dots(q_tile[0, :, :], keys.k[stage, :, :], scores, arch)
                    tiles.start_dots(grad_out_tile[0, :, :], keys.v[stage, :, :], grad_scores, arch)
                    pipeline.behind_gemms()
                    visible = [keys.walk.visible(half) for half in HALVES]
                    tiles.finish_gemms(arch, scores, grad_scores)
                    softmax.mask_edges(scores, visible)
                    if has_origins != 0:
                        for half, (low, high) in enumerate(visible):
                            origin = T.Select(low < high, origins[half], 0.0)
                            softmax.subtract_from_row(scores, half, origin)
                    for half, (low, high) in enumerate(visible):
                        shift = T.Select(low < high, lse[half], INFINITY)
                        softmax.exponentiate(scores, half, scale * LOG2_E, shift)
                        for octet in T.unroll(span // 8):
                            for i in T.unroll(2):
                                at = own(half, octet, i)
                                grad_scores[at] = scores[at] * (grad_scores[at] - row_delta[half])
                    T.copy(grad_scores, narrow_grad_scores)
                    tiles.start_gemm(narrow_grad_scores, keys.k[stage, :, :], total, arch)
                    tiles.finish_gemms(arch, total)
                    pipeline.end_step()
                tiles.store(total, (scale, scale), q_tile, grad_q, tile.locate, add=blocks is None)

    return nsa_query_gradient


@dataclass(frozen=True)
class _Rows:
    queries: QueryTile
    heads: Heads
    kv_head: Expr
    count: int

    @property
    def threads(self) -> int:
        return 2 * self.count

    def locate(self, row: Expr) -> tuple[tuple[Expr, Expr], Expr]:
        token, member = row // self.heads.group, row % self.heads.group
        index = self.queries.first_token + token, self.kv_head * self.heads.group + member
        return index, token < self.queries.tokens


@dataclass(frozen=True)
class _Keys:
    rows: _Rows
    walk: BandWalk | UnionWalk
    all_k: Buffer
    all_v: Buffer
    k: Buffer  # the pipeline's stages
    v: Buffer

    @inline
    def fetch_upcoming(self, stage: Expr) -> None:
        if self.walk.upcoming[0] != DONE:
            sequence, first = self.rows.queries.sequence, self.walk.upcoming[0] * self.k.shape[1]
            locate = locate_keys(
                pinned(sequence.first_key + first), pinned(sequence.keys - first), self.rows.kv_head
            )
            tiles.fetch(self.all_k, locate, self.k, stage, self.rows.threads)
            tiles.fetch(self.all_v, locate, self.v, stage, self.rows.threads)


@T.macro
def _open_keys(
    rows: _Rows,
    k: Buffer,
    v: Buffer,
    block_indices: Buffer,
    blocks: Blocks | None,
    only_shared: Expr,
    band: Band,
    arch: str,
) -> _Keys:
    heads = rows.heads
    shape = tiles.stage_count(arch), blocks.span if blocks is not None else TILE, heads.dim
    k_tiles, v_tiles = tiles.operand(*shape, heads.dtype), tiles.operand(*shape, heads.dtype)
    walk = (
        walk_union(
            block_indices, blocks, only_shared, rows.kv_head, rows.queries, heads, rows.count
        )
        if blocks is not None
        else walk_band(band, rows.queries, heads)
    )
    return _Keys(rows, walk, k, v, k_tiles, v_tiles)
