"""A decoding step's attention: each branch's keys are dealt out to CTAs, and a merge gates them.

A CTA has one token's group of heads, which is too few rows for WGMMA, and so is one warp or two on
`mma.sync`. Several of them share an SM, and memory bounds them.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._cuda import AMPERE, LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    max_over_lanes,
    pdl_wait,
    sum_over_lanes,
)
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import HALVES, Index, own, own_column, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, NOTES, PLACE, SEQUENCE, Settings
from cann_ops_tilelang.attention.nsa.cuda.geometry import Band, locate_keys
from cann_ops_tilelang.attention.nsa.cuda.plan import Heads
from cann_ops_tilelang.attention.nsa.cuda.step_plan import MAX_SPLITS, PEAK, SPAN, TOTAL

# Every GPU runs the tiles as this one does.
_TILES = AMPERE
# The loads that a thread of the merge has in flight.
_BATCH = 8


@dataclass(frozen=True)
class _Share:
    """A CTA's steps are `first`, `first + splits` and so on, up to `end`."""

    token: Expr
    kv_head: Expr
    sequence: Expr
    first: Expr
    splits: Expr
    end: Expr
    seen: Expr  # the key after the last one that the token sees
    start_of: Callable[[Expr], Expr]  # a step's first key


def entries_program(heads: Heads, settings: Settings, arch: str) -> Program:
    """The compressed branch. It leaves its scores for the choice of blocks."""
    tokens, rows, sequences, entries = T.dynamic("tokens, rows, sequences, entries")
    all_splits, columns = T.dynamic("all_splits, columns")

    @T.prim_func
    def nsa_decode_entries(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((sequences, entries, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((sequences, entries, heads.kv, heads.dim), heads.dtype),
        notes: T.Tensor((rows, NOTES), T.int32),
        scale: T.float32,
        splits: T.int32,
        all_scores: T.Tensor((tokens, heads.query, columns), T.float32),
        states: T.Tensor((tokens, heads.query, all_splits, 2), T.float32),
        partials: T.Tensor((tokens, heads.query, all_splits, heads.dim), T.float32),
    ) -> None:
        with T.Kernel(heads.kv, splits, tokens, threads=_threads(heads)) as (kv_head, split, token):
            pdl_wait(arch)
            sequence = materialize(notes[token, SEQUENCE])
            seen = materialize(Band.of_entries(settings).end(notes[token, PLACE]))
            steps = materialize(T.ceildiv(seen, SPAN))
            share = _Share(token, kv_head, sequence, split, splits, steps, seen, _entries_start)
            _attend(share, heads, (q, k, v), scale, all_scores, (states, partials), split)

    return nsa_decode_entries


def tokens_program(heads: Heads, settings: Settings, arch: str) -> Program:
    """The selected branch, and in the later CTAs the sliding one."""
    tokens, rows, sequences, capacity = T.dynamic("tokens, rows, sequences, capacity")
    all_splits = T.dynamic("all_splits")
    parts = settings.block_size // SPAN

    @T.prim_func
    def nsa_decode_tokens(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((sequences, capacity, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((sequences, capacity, heads.kv, heads.dim), heads.dtype),
        notes: T.Tensor((rows, NOTES), T.int32),
        scale: T.float32,
        compressed_splits: T.int32,
        selected_splits: T.int32,
        sliding_splits: T.int32,
        picks: T.Tensor((tokens, heads.kv, settings.topk), T.int32),
        states: T.Tensor((tokens, heads.query, all_splits, 2), T.float32),
        partials: T.Tensor((tokens, heads.query, all_splits, heads.dim), T.float32),
    ) -> None:
        grid = heads.kv, selected_splits + sliding_splits, tokens
        with T.Kernel(*grid, threads=_threads(heads)) as (kv_head, split, token):
            pdl_wait(arch)
            sequence, end = (
                materialize(notes[token, SEQUENCE]),
                materialize(notes[token, PLACE] + 1),
            )
            slides = split >= selected_splits
            begin = materialize(T.max(end - 1 - settings.window_size, 0))
            blocks = T.min(T.ceildiv(end, settings.block_size), settings.topk)
            start_of = functools.partial(
                _tokens_start, picks, (token, kv_head), parts, slides, begin
            )
            share = _Share(
                token,
                kv_head,
                sequence,
                materialize(T.Select(slides, split - selected_splits, split)),
                materialize(T.Select(slides, sliding_splits, selected_splits)),
                materialize(T.Select(slides, T.ceildiv(end - begin, SPAN), blocks * parts)),
                end,
                start_of,
            )
            results = states, partials
            _attend(share, heads, (q, k, v), scale, None, results, compressed_splits + split)

    return nsa_decode_tokens


def _entries_start(step: Expr) -> Expr:
    return step * SPAN


def _tokens_start(
    picks: Buffer, row: Index, parts: int, slides: Expr, window_start: Expr, step: Expr
) -> Expr:
    block = picks[(*row, T.min(step // parts, picks.shape[2] - 1))]
    return T.Select(slides, window_start + step * SPAN, (block * parts + step % parts) * SPAN)


def _threads(heads: Heads) -> int:
    return 32 * ceil_div(heads.group, 16)


def _locate_heads(share: _Share, group: int) -> tiles.Locate:
    return lambda row: ((share.token, share.kv_head * group + row), row < group)


@dataclass(frozen=True)
class _Keys:
    share: _Share
    upcoming: Buffer
    sources: tuple[Buffer, Buffer]
    staged: tuple[Buffer, Buffer]
    threads: int

    @inline
    def fetch_upcoming(self, stage: Expr) -> None:
        if self.upcoming[0] < self.share.end:
            first = materialize(self.share.start_of(self.upcoming[0]))
            count = materialize(self.share.seen - first)
            locate = locate_keys(first, count, self.share.kv_head, self.share.sequence)
            for source, staged in zip(self.sources, self.staged, strict=True):
                tiles.fetch(source, locate, staged, stage, self.threads)


@T.macro
def _attend(
    share: _Share,
    heads: Heads,
    inputs: tuple[Buffer, Buffer, Buffer],
    scale: Expr,
    all_scores: Buffer | None,
    results: tuple[Buffer, Buffer],
    place: Expr,
) -> None:
    softmax.fast_exponentials()
    threads = _threads(heads)
    rows = threads // 2
    q_tile = tiles.operand(1, rows, heads.dim, heads.dtype)
    k_tiles = tiles.operand(2, SPAN, heads.dim, heads.dtype)
    v_tiles = tiles.operand(2, SPAN, heads.dim, heads.dtype)
    scores, values = tiles.accumulator(rows, SPAN), tiles.accumulator(rows, heads.dim)
    probabilities = T.alloc_fragment((rows, SPAN), heads.dtype)
    upcoming = T.alloc_local((1,), T.int32)
    locate = _locate_heads(share, heads.group)

    upcoming[0] = share.first
    tiles.fetch(inputs[0], locate, q_tile, 0, threads)
    keys = _Keys(share, upcoming, inputs[1:], (k_tiles, v_tiles), threads)
    pipeline = tiles.start_pipeline(_TILES, k_tiles, keys.fetch_upcoming)
    state = softmax.start(materialize(scale * LOG2_E))
    T.clear(values)
    while upcoming[0] < share.end:
        first_key = materialize(share.start_of(upcoming[0]))
        upcoming[0] += share.splits
        pipeline.begin_step()
        tiles.start_dots(q_tile[0, :, :], k_tiles[pipeline.stage, :, :], scores, _TILES)
        if all_scores is not None:
            _store_rows(scores, all_scores, locate, (), first_key)
        softmax.update(state, scores, [(T.int32(0), share.seen - first_key)] * 2)
        softmax.rescale_output(state, values)
        T.copy(scores, probabilities)
        tiles.start_gemm(probabilities, v_tiles[pipeline.stage, :, :], values, _TILES)
        pipeline.end_step()

    tiles.await_fetches(_TILES)  # without a step, those of the queries are still in flight
    _store_rows(values, results[1], locate, (place,), 0)
    total = T.alloc_var(T.float32)
    for half in HALVES:
        total = state.partial_sum[half]
        sum_over_lanes(total, 4)
        index, exists = locate(own_row(half))
        if exists & tiles.is_first_in_quad():
            results[0][(*index, place, PEAK)] = state.row_max[half]
            results[0][(*index, place, TOTAL)] = total


@T.macro
def _store_rows(
    tile: Buffer, target: Buffer, locate: tiles.Locate, inner: Index, first_column: Expr
) -> None:
    pair = T.alloc_local((2,), T.float32)
    for half in HALVES:
        index, exists = locate(own_row(half))
        if exists:
            for octet in T.unroll(tile.shape[1] // 8):
                for i in T.unroll(2):
                    pair[i] = tile[own(half, octet, i)]
                for i in T.vectorized(2):
                    target[(*index, *inner, first_column + own_column(octet, i))] = pair[i]


@T.macro
def join_splits(
    states: Buffer, index: Index, first: Expr, count: Expr, scale: Expr
) -> tuple[Expr, Expr]:
    """A warp finds a head's highest peak, and the factor that normalises weights against it."""
    peaks, totals = (T.alloc_local((MAX_SPLITS // 32,), T.float32) for _ in range(2))
    origin, total = T.alloc_var(T.float32), T.alloc_var(T.float32)
    origin = -INFINITY
    for i in T.unroll(MAX_SPLITS // 32):
        split = 32 * i + T.get_thread_binding() % 32
        peaks[i] = T.if_then_else(split < count, states[(*index, first + split, PEAK)], -INFINITY)
        totals[i] = T.if_then_else(split < count, states[(*index, first + split, TOTAL)], 0.0)
        origin = T.max(origin, peaks[i])
    max_over_lanes(origin, 32)
    origin = T.Select(origin == -INFINITY, 0.0, origin)
    total = 0
    for i in T.unroll(MAX_SPLITS // 32):
        total += totals[i] * T.exp2((peaks[i] - origin) * scale)
    sum_over_lanes(total, 32)
    return origin, materialize(T.Select(total == 0, 0.0, 1 / total))


def merge_program(dim: int, dtype: str, arch: str) -> Program:
    """A CTA for each head of each token, and a warp for each branch."""
    tokens, heads, all_splits = T.dynamic("tokens, heads, all_splits")
    width = dim // 32

    @T.prim_func
    def nsa_decode_merge(
        states: T.Tensor((tokens, heads, all_splits, 2), T.float32),
        partials: T.Tensor((tokens, heads, all_splits, dim), T.float32),
        gates: T.Tensor((tokens, heads, BRANCHES), dtype),
        scale: T.float32,
        compressed_splits: T.int32,
        selected_splits: T.int32,
        sliding_splits: T.int32,
        out: T.Tensor((tokens, heads, dim), dtype),
    ) -> None:
        with T.Kernel(heads, tokens, threads=32 * BRANCHES) as (head, token):
            softmax.fast_exponentials()
            tiles.set_passes()
            gated = T.alloc_shared((BRANCHES, dim), T.float32)
            vectors = T.alloc_local((_BATCH, width), T.float32)
            peaks = T.alloc_local((_BATCH,), T.float32)
            total = T.alloc_local((width,), T.float32)
            done = T.alloc_var(T.int32)
            branch, column = T.get_thread_binding() // 32, T.get_thread_binding() % 32 * width
            ends = compressed_splits, compressed_splits + selected_splits
            first = materialize(T.Select(branch == 0, 0, T.Select(branch == 1, *ends)))
            later = T.Select(branch == 1, selected_splits, sliding_splits)
            count = materialize(T.Select(branch == 0, compressed_splits, later))

            pdl_wait(arch)
            origin, factor = join_splits(states, (token, head), first, count, scale * LOG2_E)
            T.clear(total)
            done = 0
            while done < count:
                for i in T.unroll(_BATCH):
                    split = materialize(first + T.min(done + i, count - 1))
                    peaks[i] = T.Select(
                        done + i < count, states[token, head, split, PEAK], -INFINITY
                    )
                    for j in T.vectorized(width):
                        vectors[i, j] = partials[token, head, split, column + j]
                for i in T.unroll(_BATCH):
                    weight = materialize(T.exp2((peaks[i] - origin) * (scale * LOG2_E)))
                    for j in T.unroll(width):
                        total[j] += weight * vectors[i, j]
                done += _BATCH
            gate = materialize(T.cast(gates[token, head, branch], T.float32) * factor)
            for j in T.vectorized(width):
                gated[branch, column + j] = gate * total[j]
            T.sync_threads()
            if branch == 0:
                for j in T.vectorized(width):
                    at = column + j
                    out[token, head, at] = gated[0, at] + gated[1, at] + gated[2, at]

    return nsa_decode_merge
