"""The gradient of the queries: a CTA holds some, and the keys that they see stream past."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import HALVES, own, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import COMPRESSED, FIELDS, SLIDING
from cann_ops_tilelang.attention.nsa.cuda import partials, row_terms
from cann_ops_tilelang.attention.nsa.cuda.geometry import (
    Band,
    Packing,
    Unrouted,
    find_query_tile,
    is_near,
    read_sequence,
)
from cann_ops_tilelang.attention.nsa.cuda.plan import BOTH, TERMS, TILE, Blocks, Heads
from cann_ops_tilelang.attention.nsa.cuda.query_tiles import Keys, Rows, key_stages
from cann_ops_tilelang.attention.nsa.cuda.row_terms import DELTA, LSE, ORIGIN, SIGN
from cann_ops_tilelang.attention.nsa.cuda.walks import DONE, walk_band, walk_union

_THREADS = 2 * TILE

# For one of the thread's rows and the current tile of keys: that row's terms, by their index.
_TermsOf = Callable[[int], list[Expr]]


def blocks_program(heads: Heads, blocks: Blocks, arch: str) -> Program:
    """That of the listed blocks, less those that begin within `reach` of the token."""
    tokens, term_heads, columns = T.dynamic("tokens, term_heads, columns")

    @T.prim_func
    def nsa_blocks_query_gradient(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        grad_out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        terms: T.Tensor((tokens, term_heads, TERMS), T.float32),
        first_term_head: T.int32,
        sequences: T.Tensor((FIELDS, columns), T.int32),
        block_indices: T.Tensor((heads.kv, tokens, blocks.topk), T.int32),
        reach: T.int32,
        scale: T.float32,
        grad_q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        first_head: T.int32,
        chunk_heads: T.int32,
    ) -> None:
        packing, unrouted = Packing(sequences, tokens, Band()), Unrouted(reach=reach)
        grid = packing.slots(TILE // heads.group), chunk_heads
        with T.Kernel(*grid, threads=_THREADS) as (cta, head):
            kv_head = materialize(first_head + head)
            queries = find_query_tile(packing, cta, TILE // heads.group)
            if queries.tokens > 0:
                rows = Rows(queries, heads, kv_head, TILE)
                held = _hold_queries(q, grad_out, rows)
                own_terms = _load_terms(terms, (), rows, first_term_head)
                walk = walk_union(
                    block_indices, blocks, unrouted.excludes, kv_head, queries, heads, TILE
                )
                keys = Keys(rows, walk, k, v, *key_stages(heads, blocks.span, arch))
                pipeline = tiles.start_pipeline(arch, keys.k, keys.fetch_upcoming)
                T.clear(held.total)
                _accumulate(held, keys, pipeline, own_terms.__getitem__, own_terms, scale)
                tiles.store(held.total, (scale, scale), held.q, grad_q, rows.locate)

    return nsa_blocks_query_gradient


def bands_program(heads: Heads, blocks: Blocks, arch: str) -> Program:
    """Finishes it for a chunk: both bands, the selected tiles that are `near`, and the others'.

    The others' is in partial rows if `key_major`, and otherwise in `grad_q`.
    """
    tokens, entries, columns = T.dynamic("tokens, entries, columns")
    route_rows, route_slots = T.dynamic("route_rows, route_slots")
    tile = TILE // heads.group

    @T.prim_func
    def nsa_bands_query_gradient(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        grad_out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        terms: T.Tensor((BOTH + 1, tokens, heads.query, TERMS), T.float32),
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
        routes: T.Tensor((route_rows, blocks.slots), T.int32),
        partial_grad_q: T.Tensor((route_slots, heads.group * heads.dim), heads.dtype),
        first_head: T.int32,
        chunk_heads: T.int32,
        first_token: T.int32,
        chunk_tokens: T.int32,
    ) -> None:
        sliding = Packing(sequences, chunk_tokens, Band(window=window), first_token)
        compressed = replace(sliding, band=Band(size, stride_bits))
        with T.Kernel(sliding.slots(tile), chunk_heads, threads=_THREADS) as (cta, head):
            queries = find_query_tile(sliding, cta, tile)
            if queries.tokens > 0:
                rows = Rows(queries, heads, materialize(first_head + head), TILE)
                held = _hold_queries(q, grad_out, rows)
                stages = key_stages(heads, TILE, arch)
                keys = Keys(rows, walk_band(sliding.band, queries, heads), k, v, *stages)
                pipeline = tiles.start_pipeline(arch, keys.k, keys.fetch_upcoming)
                alone = _load_terms(terms, (SLIDING,), rows)
                both = _load_terms(terms, (BOTH,), rows)
                members = [T.min(own_row(h) // heads.group, queries.tokens - 1) for h in HALVES]
                chosen = [materialize(near[rows.kv_head, queries.first_token + m]) for m in members]
                T.clear(held.total)
                if key_major != 0:
                    first_route = head * chunk_tokens + queries.first_token - first_token
                    places = [materialize(first_route + member) for member in members]
                    partials.add_to(held.total, routes, partial_grad_q, places, 1 / scale)
                of_window = functools.partial(_window_terms, keys, alone, both, chosen)
                _accumulate(held, keys, pipeline, of_window, alone + both, scale)

                sequence = read_sequence(compressed, queries.sequence.number)
                entry_rows = replace(rows, queries=replace(queries, sequence=sequence))
                walk = walk_band(compressed.band, entry_rows.queries, heads)
                keys = Keys(entry_rows, walk, k_compressed, v_compressed, *stages)
                pipeline = replace(pipeline, fetch_next=keys.fetch_upcoming)
                keys.fetch_upcoming(pipeline.stage)
                own_terms = _load_terms(terms, (COMPRESSED,), rows)
                _accumulate(held, keys, pipeline, own_terms.__getitem__, own_terms, scale)
                factors, adds = (scale, scale), key_major == 0
                tiles.store(held.total, factors, held.q, grad_q, rows.locate, add=adds)

    return nsa_bands_query_gradient


@dataclass(frozen=True)
class _Queries:
    q: Buffer
    grad_out: Buffer
    total: Buffer  # not yet scaled


@T.macro
def _hold_queries(q: Buffer, grad_out: Buffer, rows: Rows) -> _Queries:
    softmax.fast_exponentials()
    q_tile = tiles.operand(1, TILE, rows.heads.dim, rows.heads.dtype)
    grad_out_tile = tiles.operand(1, TILE, rows.heads.dim, rows.heads.dtype)
    tiles.fetch(q, rows.locate, q_tile, 0, _THREADS)
    tiles.fetch(grad_out, rows.locate, grad_out_tile, 0, _THREADS)
    return _Queries(q_tile, grad_out_tile, tiles.accumulator(TILE, rows.heads.dim))


def _load_terms(
    terms: Buffer, outer: tuple[int, ...], rows: Rows, first_head: Expr = 0
) -> list[list[Expr]]:
    places = [rows.locate(own_row(half)) for half in HALVES]
    loaded = [
        row_terms.load(terms, (*outer, token, head - first_head), exists)
        for (token, head), exists in places
    ]
    return [[held[i] for i in range(TERMS)] for held in loaded]


def _window_terms(
    keys: Keys, alone: list[list[Expr]], both: list[list[Expr]], chosen: list[Expr], half: int
) -> list[Expr]:
    position = keys.rows.queries.position(own_row(half) // keys.rows.heads.group)
    selected = materialize(is_near(chosen[half], position - keys.walk.current[0] * TILE))
    return [T.Select(selected, *pair) for pair in zip(both[half], alone[half], strict=True)]


@T.macro
def _accumulate(
    held: _Queries,
    keys: Keys,
    pipeline: tiles.Pipeline,
    terms_of: _TermsOf,
    all_terms: list[list[Expr]],
    scale: Expr,
) -> None:
    """Walk to the end. `all_terms` are those that `terms_of` may give."""
    arch, span, dtype = pipeline.arch, int(keys.k.shape[1]), keys.rows.heads.dtype
    scores, grad_scores = tiles.accumulator(TILE, span), tiles.accumulator(TILE, span)
    narrow_grad_scores = T.alloc_fragment((TILE, span), dtype)
    has_origins = materialize(
        T.any_sync(functools.reduce(T.Or, [x[ORIGIN] != 0 for x in all_terms]))
    )
    while keys.walk.upcoming[0] != DONE:
        keys.walk.advance()
        pipeline.begin_step()
        stage = pipeline.stage
        tiles.start_dots(held.q[0, :, :], keys.k[stage, :, :], scores, arch)
        tiles.start_dots(held.grad_out[0, :, :], keys.v[stage, :, :], grad_scores, arch)
        pipeline.behind_gemms()
        visible = [keys.walk.visible(half) for half in HALVES]
        terms = [terms_of(half) for half in HALVES]
        tiles.finish_gemms(arch, scores, grad_scores)
        softmax.mask_edges(scores, visible)
        if has_origins != 0:
            for half, (low, high) in enumerate(visible):
                origin = T.Select(low < high, terms[half][ORIGIN], 0.0)
                softmax.subtract_from_row(scores, half, origin)
        for half, (low, high) in enumerate(visible):
            shift = T.Select(low < high, terms[half][LSE], INFINITY)
            softmax.exponentiate(scores, half, scale * LOG2_E, shift)
            slope = materialize(terms[half][SIGN] / row_terms.boost(dtype))
            offset = materialize(-terms[half][SIGN] * terms[half][DELTA])
            for octet in T.unroll(span // 8):
                for i in T.unroll(2):
                    at = own(half, octet, i)
                    grad_scores[at] = scores[at] * T.fma(grad_scores[at], slope, offset)
        T.copy(grad_scores, narrow_grad_scores)
        tiles.start_gemm(narrow_grad_scores, keys.k[stage, :, :], held.total, arch)
        tiles.finish_gemms(arch, held.total)
        pipeline.end_step()
