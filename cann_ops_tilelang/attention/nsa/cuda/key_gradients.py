"""The gradients of keys and values: a CTA holds a tile of them, and their queries stream past.

Keys lie on the M axis of the GEMMs, so the probabilities feed the next GEMM from registers.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, search
from cann_ops_tilelang._cuda.tiles import HALVES, Index, Locate, own, own_column, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS, SLIDING
from cann_ops_tilelang.attention.nsa.cuda import partials, routing, row_terms
from cann_ops_tilelang.attention.nsa.cuda.geometry import (
    Band,
    Packing,
    is_near,
    locate_keys,
    read_sequence,
)
from cann_ops_tilelang.attention.nsa.cuda.plan import BOTH, TERMS, TILE, Blocks, Heads
from cann_ops_tilelang.attention.nsa.cuda.routing import THREADS
from cann_ops_tilelang.attention.nsa.cuda.row_terms import DELTA, LSE, ORIGIN, SIGN
from cann_ops_tilelang.attention.nsa.cuda.stream import Run, Stream, fetch_step


def blocks_gradient_program(heads: Heads, blocks: Blocks, arch: str) -> Program:
    """Adds each piece's share to FP32 `sums`, atomically, and in a fixed order if `ordered`.

    If `with_queries`, it also writes partial rows of the queries' gradient.
    """
    tokens, term_heads, sum_heads, route_slots = T.dynamic(
        "tokens, term_heads, sum_heads, route_slots"
    )
    list_rows, list_words, pieces, route_rows = T.dynamic(
        "list_rows, list_words, pieces, route_rows"
    )

    @T.prim_func
    def nsa_blocks_key_gradients(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((tokens, heads.kv, heads.dim), heads.dtype),
        grad_out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        terms: T.Tensor((tokens, term_heads, TERMS), T.float32),
        first_term_head: T.int32,
        scale: T.float32,
        first_head: T.int32,
        first_token: T.int32,
        chunk_tokens: T.int32,
        piece_tokens: T.int32,
        head_tiles: T.int32,
        lists: T.Tensor((list_rows, list_words), T.int32),
        queue: T.Tensor((pieces, 4), T.int32),
        routes: T.Tensor((route_rows, blocks.slots), T.int32),
        ordered: T.int32,
        with_queries: T.int32,
        partial_grad_q: T.Tensor((route_slots, heads.group * heads.dim), heads.dtype),
        sums: T.Tensor((2, tokens, sum_heads, heads.dim), T.float32),
    ) -> None:
        chunk = routing.Chunk(
            first_head, first_token, chunk_tokens, piece_tokens, head_tiles, lists, queue, routes
        )
        with T.Kernel(pieces, threads=THREADS) as cta:
            if cta < chunk.pieces:
                piece = routing.take_piece(chunk, cta)
                locate = locate_keys(piece.first_key, piece.keys, piece.kv_head)
                keys = _hold_keys(k, v, locate, piece.keys, piece.diagonal, Band(), heads)
                stream = Stream(
                    piece.token, routing.read_entries(piece), heads.group, piece.kv_head
                )
                after_step = functools.partial(
                    _store_query_gradient,
                    with_queries,
                    keys,
                    piece,
                    stream,
                    scale,
                    partial_grad_q,
                    arch,
                )
                queries = _Queries(
                    q, grad_out, terms, lambda token, head, _: (token, head - first_term_head)
                )
                _accumulate(keys, stream, queries, scale, arch, after_step)

                if ordered != 0:
                    routing.await_turn(piece)
                _add_to_sums(keys.grad_k, scale, sums, 0, piece)
                _add_to_sums(keys.grad_v, 1 / row_terms.boost(heads.dtype), sums, 1, piece)
                if ordered != 0:
                    routing.pass_turn(piece)

    return nsa_blocks_key_gradients


def narrow_program(dim: int, dtype: str) -> Program:
    """Rounds some heads' `sums` into the gradients."""
    tokens, sum_heads, kv_heads = T.dynamic("tokens, sum_heads, kv_heads")
    across = dim // VECTOR

    @T.prim_func
    def nsa_narrow_sums(
        sums: T.Tensor((2, tokens, sum_heads, dim), T.float32),
        first_head: T.int32,
        chunk_heads: T.int32,
        grad_k: T.Tensor((tokens, kv_heads, dim), dtype),
        grad_v: T.Tensor((tokens, kv_heads, dim), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, THREADS // across), chunk_heads, threads=THREADS) as (
            cta,
            head,
        ):
            token = cta * (THREADS // across) + T.get_thread_binding() // across
            column = T.get_thread_binding() % across * VECTOR
            if token < tokens:
                for i in T.vectorized(VECTOR):
                    grad_k[token, first_head + head, column + i] = sums[0, token, head, column + i]
                for i in T.vectorized(VECTOR):
                    grad_v[token, first_head + head, column + i] = sums[1, token, head, column + i]

    return nsa_narrow_sums


def band_gradient_program(heads: Heads, arch: str) -> Program:
    """A sequence's queries are cut into `splits`, whose gradients the caller adds up.

    Every tile of keys cuts them at the same places, so the CTAs that run together read the same
    queries, and find them in L2. The sliding `branch` also serves the selected tiles that are
    `near`, and adds its results to those of the others.
    """
    tokens, key_rows, columns, splits = T.dynamic("tokens, key_rows, columns, splits")

    @T.prim_func
    def nsa_band_key_gradients(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        grad_out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        terms: T.Tensor((BOTH + 1, tokens, heads.query, TERMS), T.float32),
        sequences: T.Tensor((FIELDS, columns), T.int32),
        near: T.Tensor((heads.kv, tokens), T.int32),
        branch: T.int32,
        size: T.int32,
        stride_bits: T.int32,
        window: T.int32,
        scale: T.float32,
        grad_k: T.Tensor((splits, key_rows, heads.kv, heads.dim), heads.dtype),
        grad_v: T.Tensor((splits, key_rows, heads.kv, heads.dim), heads.dtype),
    ) -> None:
        band = Band(size, stride_bits, window)
        packing = Packing(sequences, tokens, band)
        slots = key_rows // TILE + packing.sequences
        # Head by head, and in each the last queries first, as they see the most tiles.
        with T.Kernel(slots * heads.kv * splits, threads=THREADS) as cta:
            kv_head = materialize(cta // slots // splits)
            split = materialize(splits - 1 - cta // slots % splits)
            slot = materialize(cta % slots)
            s = search(
                packing.sequences,
                lambda s: (packing.first_token(s) >> stride_bits) // TILE + s,
                slot,
            )
            sequence = read_sequence(packing, s)
            # The sequence's rows include the unused ones after its keys, whose gradient is zero.
            first_row = sequence.first_token >> stride_bits
            first_key = materialize((slot - s - first_row // TILE) * TILE)
            rows = materialize(
                T.min(sequence.end_token >> stride_bits, key_rows) - first_row - first_key
            )
            if rows > 0:
                count = materialize(T.min(sequence.keys - first_key, rows))
                locate = locate_keys(materialize(first_row + first_key), count, kv_head)
                diagonal = materialize(sequence.first_token + (first_key << stride_bits))
                keys = _hold_keys(k, v, locate, count, diagonal, band, heads)

                begin = diagonal + band.last_token(0)
                reach = T.min(band.last_token(TILE - 1) + window + 1, sequence.end_token - diagonal)
                end = T.Select(count > 0, diagonal + reach, begin)
                length = sequence.end_token - sequence.first_token
                share = materialize(T.ceildiv(T.ceildiv(length, splits), 16) * 16)
                start = sequence.first_token + split * share
                first = materialize(T.max(start, begin))
                entries = materialize(T.min(start + share, end) - first)
                stream = Run(lambda entry: first + entry, entries, heads.group, kv_head)
                terms_at = functools.partial(_band_terms_at, near, branch, kv_head, diagonal)
                _accumulate(keys, stream, _Queries(q, grad_out, terms, terms_at), scale, arch, None)

                place = locate_keys(first_row + first_key, rows, kv_head, split)
                adds, factor = branch == SLIDING, 1 / row_terms.boost(heads.dtype)
                tiles.store(keys.grad_k, (scale, scale), keys.k, grad_k, place, add=adds)
                tiles.store(keys.grad_v, (factor, factor), keys.v, grad_v, place, add=adds)

    return nsa_band_key_gradients


@T.macro
def _band_terms_at(
    near: Buffer, branch: Expr, kv_head: Expr, diagonal: Expr, token: Expr, head: Expr, exists: Expr
) -> Index:
    word = materialize(T.if_then_else((branch == SLIDING) & exists, near[kv_head, token], 0))
    return T.Select(is_near(word, token - diagonal), BOTH, branch), token, head


@dataclass(frozen=True)
class _Keys:
    k: Buffer
    v: Buffer
    grad_k: Buffer
    grad_v: Buffer
    count: Expr
    diagonal: Expr  # the first token that the first key stands for
    band: Band

    def sees(self, token: Expr, key: Expr) -> Expr:
        distance = token - self.diagonal - self.band.last_token(key)
        return (distance >= 0) & (distance <= self.band.window) & (key < self.count)


@dataclass(frozen=True)
class _Queries:
    q: Buffer
    grad_out: Buffer
    terms: Buffer
    terms_at: Callable[[Expr, Expr, Expr], Index]  # of a token and head, and whether they exist


@dataclass(frozen=True)
class _Stages:
    q: Buffer
    grad_out: Buffer
    terms: Buffer  # [stages, terms, rows]

    def origin(self, stage: Expr, row: Expr) -> Expr:
        return self.terms[stage, ORIGIN, row]


@T.macro
def _hold_keys(
    k: Buffer, v: Buffer, locate: Locate, count: Expr, diagonal: Expr, band: Band, heads: Heads
) -> _Keys:
    k_tile = tiles.operand(1, TILE, heads.dim, heads.dtype)
    v_tile = tiles.operand(1, TILE, heads.dim, heads.dtype)
    tiles.fetch(k, locate, k_tile, 0, THREADS)
    tiles.fetch(v, locate, v_tile, 0, THREADS)
    grad_k, grad_v = tiles.accumulator(TILE, heads.dim), tiles.accumulator(TILE, heads.dim)
    return _Keys(k_tile, v_tile, grad_k, grad_v, count, diagonal, band)


@T.macro
def _accumulate(
    keys: _Keys,
    stream: Stream,
    queries: _Queries,
    scale: Expr,
    arch: str,
    after_step: Callable[[Buffer, Expr], None] | None,
) -> None:
    """Rows past the stream's end are zeros, their terms included, and so add nothing."""
    softmax.fast_exponentials()
    stages, dim, dtype = tiles.stage_count(arch), int(keys.k.shape[2]), keys.k.dtype
    staged = _Stages(
        tiles.operand(stages, TILE, dim, dtype),
        tiles.operand(stages, TILE, dim, dtype),
        T.alloc_shared((stages, TERMS, TILE), T.float32),
    )
    scores, grad_scores = tiles.accumulator(TILE, TILE), tiles.accumulator(TILE, TILE)
    probabilities = T.alloc_fragment((TILE, TILE), dtype)
    narrow_grad_scores = T.alloc_fragment((TILE, TILE), dtype)
    pair = T.alloc_local((2,), T.float32)
    upcoming = T.alloc_local((1,), T.int32)
    slope = T.float32(1 / row_terms.boost(dtype))

    T.clear(keys.grad_k)
    T.clear(keys.grad_v)
    upcoming[0] = 0
    pipeline = tiles.start_pipeline(
        arch, staged.q, functools.partial(_fetch_queries, queries, staged, stream, upcoming)
    )
    while upcoming[0] < stream.rows:
        first_row = materialize(upcoming[0])
        upcoming[0] += TILE
        pipeline.begin_step()
        stage = pipeline.stage
        tiles.start_dots(keys.k[0, :, :], staged.q[stage, :, :], scores, arch)
        tiles.start_dots(keys.v[0, :, :], staged.grad_out[stage, :, :], grad_scores, arch)
        pipeline.behind_gemms()
        unusual = _is_unusual(staged, stage)
        tiles.finish_gemms(arch, scores, still_running=1)
        if unusual != 0:
            softmax.subtract_from_columns(scores, functools.partial(staged.origin, stage))
        for octet in T.unroll(TILE // 8):
            for i in T.vectorized(2):
                pair[i] = staged.terms[stage, LSE, own_column(octet, i)]
            for half in HALVES:
                for i in T.unroll(2):
                    at = own(half, octet, i)
                    scores[at] = T.exp2(T.fma(scores[at], scale * LOG2_E, -pair[i]))
        if unusual != 0:
            for octet in T.unroll(TILE // 8):
                for i in T.unroll(2):
                    sign = staged.terms[stage, SIGN, own_column(octet, i)]
                    for half in HALVES:
                        scores[own(half, octet, i)] *= sign
        _mask(keys, stream, first_row, scores)
        T.copy(scores, probabilities)
        tiles.start_gemm(probabilities, staged.grad_out[stage, :, :], keys.grad_v, arch)
        tiles.finish_gemms(arch, grad_scores, still_running=1)
        for octet in T.unroll(TILE // 8):
            for i in T.vectorized(2):
                pair[i] = staged.terms[stage, DELTA, own_column(octet, i)]
            for half in HALVES:
                for i in T.unroll(2):
                    at = own(half, octet, i)
                    grad_scores[at] = scores[at] * T.fma(grad_scores[at], slope, -pair[i])
        T.copy(grad_scores, narrow_grad_scores)
        tiles.start_gemm(narrow_grad_scores, staged.q[stage, :, :], keys.grad_k, arch)
        tiles.finish_gemms(arch, keys.grad_v, keys.grad_k)
        if after_step is not None:
            after_step(narrow_grad_scores, first_row)
        pipeline.end_step()


@T.macro
def _fetch_queries(
    queries: _Queries, staged: _Stages, stream: Stream, upcoming: Buffer, stage: Expr
) -> None:
    if upcoming[0] < stream.rows:
        locate = stream.step_from(upcoming[0])
        row = T.get_thread_binding() % TILE
        (token, head), exists = locate(row)
        of_terms = queries.terms_at(token, head, exists)
        fetch_step(locate, stage, (queries.q, staged.q), (queries.grad_out, staged.grad_out))
        for i in tuple(range(2)):
            term = T.get_thread_binding() // TILE * 2 + i
            source = queries.terms, (*of_terms, term)
            tiles.fetch_elements(*source, staged.terms, (stage, term, row), 1, exists)


@T.macro
def _is_unusual(staged: _Stages, stage: Expr) -> Expr:
    """Whether any of the step's rows has an origin or a negative gate."""
    origins, signs = T.alloc_local((2,), T.float32), T.alloc_local((2,), T.float32)
    for held, term in ((origins, ORIGIN), (signs, SIGN)):
        for i in T.vectorized(2):
            held[i] = staged.terms[stage, term, T.get_thread_binding() % 32 * 2 + i]
    has_origin = (origins[0] != 0) | (origins[1] != 0)
    return materialize(T.any_sync(has_origin | (T.min(signs[0], signs[1]) < 0)))


@T.macro
def _mask(keys: _Keys, stream: Stream, first_row: Expr, probabilities: Buffer) -> None:
    """Tokens ascend, so if both far corners of a step are visible, all of it is."""
    first, last = stream.token(first_row), stream.token(first_row + TILE - 1)
    if not (keys.sees(first, TILE - 1) & keys.sees(last, 0)):
        for octet in T.unroll(TILE // 8):
            for i in T.unroll(2):
                token = materialize(stream.token(first_row + own_column(octet, i)))
                for half in HALVES:
                    if not keys.sees(token, own_row(half)):
                        probabilities[own(half, octet, i)] = 0


@T.macro
def _store_query_gradient(
    wanted: Expr,
    keys: _Keys,
    piece: routing.Piece,
    stream: Stream,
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
        options = {"transpose_A": True, "clear_accum": True}
        tiles.start_gemm(staged[0, :, :], keys.k[0, :, :], grad_q, arch, **options)
        tiles.finish_gemms(arch, grad_q)
        for half in HALVES:
            row = first_row + own_row(half)
            if row < stream.rows:
                route = materialize(piece.route(row // stream.group))
                partials.store(grad_q, half, scale, partial_grad_q, route, row % stream.group)


@T.macro
def _add_to_sums(
    values: Buffer, factor: Expr, sums: Buffer, which: int, piece: routing.Piece
) -> None:
    pair = T.alloc_local((2,), T.float32)
    for half in HALVES:
        if own_row(half) < piece.keys:
            key = materialize(piece.first_key + own_row(half))
            for octet in T.unroll(values.shape[1] // 8):
                for i in T.unroll(2):
                    pair[i] = values[own(half, octet, i)] * factor
                T.atomic_addx2(sums[which, key, piece.head, own_column(octet)], pair[0:2])
