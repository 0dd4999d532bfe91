"""Finishes the gradient of the queries for one chunk. It is query-major.

    grad_q = the selected branch's gradient from the tiles that are not near
           + scale * sum_j grad_scores[j] * k[j]               over the sliding window
           + scale * sum_c grad_scores[c] * k_compressed[c]    over the visible entries

In a tile of the window that is near for a token, that token's rows use the constants of `BOTH`.
`nsa/cuda/query_gradient.py` has the main loop and its pipeline, which runs once for each band.
"""

import functools
from dataclasses import replace

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import COMPRESSED, FIELDS, SLIDING
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import Packing, find_query_tile, read_sequence
from cann_ops_tilelang.attention.nsa.cuda.query_gradient import (
    accumulate,
    hold_queries,
    load_own_constants,
)
from cann_ops_tilelang.attention.nsa.cuda.query_tiles import KeyStream, QueryRows, key_stages
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS, TILE, WARPGROUP, Heads
from cann_ops_tilelang.attention.nsa.native.cuda.band_walk import walk_band
from cann_ops_tilelang.attention.nsa.native.cuda.plan import BOTH
from cann_ops_tilelang.attention.nsa.selected.cuda import partials
from cann_ops_tilelang.attention.nsa.selected.cuda.picks import is_near
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks


def bands_query_gradient_program(heads: Heads, blocks: Blocks, arch: str) -> Program:
    """The selected branch's gradient comes in partial rows if `key_major`, or else in `grad_q`."""
    tokens, entries, columns = T.dynamic("tokens, entries, columns")
    route_rows, partial_rows = T.dynamic("route_rows, partial_rows")
    tile = TILE // heads.group

    @T.prim_func
    def nsa_bands_query_gradient(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        grad_out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        row_constants: T.Tensor((BOTH + 1, tokens, heads.query, ROW_CONSTANTS), T.float32),
        k_compressed: T.Tensor((entries, heads.kv, heads.dim), heads.dtype),
        v_compressed: T.Tensor((entries, heads.kv, heads.dim), heads.dtype),
        sequences: T.Tensor((FIELDS, columns), T.int32),
        near: T.Tensor((heads.kv, tokens), T.int32),
        size: T.int32,
        stride_bits: T.int32,
        window: T.int32,
        scale: T.float32,
        key_major: T.int32,
        grad_q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        routes: T.Tensor((route_rows, blocks.picks), T.int32),
        partial_grad_q: T.Tensor((partial_rows, heads.group * heads.dim), heads.dtype),
        first_head: T.int32,
        chunk_heads: T.int32,
        first_token: T.int32,
        chunk_tokens: T.int32,
    ) -> None:
        sliding = Packing(sequences, chunk_tokens, Band(window=window), first_token)
        compressed = replace(sliding, band=Band(size, stride_bits))
        with T.Kernel(sliding.max_tiles(tile), chunk_heads, threads=WARPGROUP) as (cta, head):
            queries = find_query_tile(sliding, cta, tile)
            if queries.tokens > 0:
                rows = QueryRows(queries, heads, materialize(first_head + head), TILE)
                held = hold_queries(q, grad_out, rows)
                stages = key_stages(heads, TILE, arch)
                keys = KeyStream(rows, walk_band(sliding.band, queries, heads), k, v, *stages)
                pipeline = tiles.start_pipeline(arch, keys.k, keys.fetch_upcoming)
                alone = load_own_constants(row_constants, (SLIDING,), rows)
                both = load_own_constants(row_constants, (BOTH,), rows)
                own_tokens = [T.min(own_row(h) // heads.group, queries.tokens - 1) for h in HALVES]
                near_words = [
                    materialize(near[rows.kv_head, queries.first_token + m]) for m in own_tokens
                ]
                T.clear(held.grad_q)
                if key_major != 0:
                    first_route = head * chunk_tokens + queries.first_token - first_token
                    own_routes = [materialize(first_route + token) for token in own_tokens]
                    partials.add_to(held.grad_q, routes, partial_grad_q, own_routes, 1 / scale)
                of_window = functools.partial(_window_constants, keys, alone, both, near_words)
                accumulate(held, keys, pipeline, of_window, alone + both, scale)

                sequence = read_sequence(compressed, queries.sequence.number)
                entry_rows = replace(rows, queries=replace(queries, sequence=sequence))
                walk = walk_band(compressed.band, entry_rows.queries, heads)
                keys = KeyStream(entry_rows, walk, k_compressed, v_compressed, *stages)
                pipeline = replace(pipeline, fetch_next=keys.fetch_upcoming)
                keys.fetch_upcoming(pipeline.stage)
                constants = load_own_constants(row_constants, (COMPRESSED,), rows)
                accumulate(held, keys, pipeline, constants.__getitem__, constants, scale)
                factors, adds = (scale, scale), key_major == 0
                tiles.store(held.grad_q, factors, held.q, grad_q, rows.locate, add=adds)

    return nsa_bands_query_gradient


def _window_constants(
    keys: KeyStream,
    alone: list[list[Expr]],
    both: list[list[Expr]],
    near_words: list[Expr],
    half: int,
) -> list[Expr]:
    """The constants of one of the thread's rows, for the current tile of the window."""
    position = keys.rows.queries.position(own_row(half) // keys.rows.heads.group)
    selected = materialize(is_near(near_words[half], position - keys.walk.current[0] * TILE))
    return [T.Select(selected, *pair) for pair in zip(both[half], alone[half], strict=True)]
