"""Split-KV attention for decoding. A CTA has one token, one KV head, and one split of a branch.

    S                  = Q K^T                                  over the split's keys
    split_stats[split] = row_max, and the sum of exp(scale * (S - row_max))
    partials[split]    = exp(scale * (S - row_max)) V           not normalised

`row_max` is that of `_cuda/softmax.py`, which may trail the true maximum. The splits of the three
branches lie end to end on one axis, and `combine.py` adds them up.

A group of heads is too few rows for WGMMA, so a CTA is one warp or two, on `mma.sync`. Several CTAs
share an SM, and memory bounds them. K and V pass through two stages:

    cp.async       | K and V of the split's next 32 keys, into the other stage |
    tensor cores   | Q K^T |                | P V                              |
    CUDA cores     |       | online softmax |                                  |
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._cuda import AMPERE, LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait, sum_over_lanes
from cann_ops_tilelang._cuda.tiles import HALVES, Index, own, own_column, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.nsa.contract import Settings
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import locate_keys
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.decode.contract import INFO_COLUMNS, POSITION, SEQUENCE
from cann_ops_tilelang.attention.nsa.decode.cuda.plan import ROW_MAX, ROW_SUM, STEP_KEYS

# Every GPU uses the `mma.sync` and the two stages that Ampere does.
_TILES = AMPERE


@dataclass(frozen=True)
class _Split:
    """The work of one CTA. Its steps are `first`, `first + splits` and so on, up to `end`."""

    token: Expr
    kv_head: Expr
    sequence: Expr
    first: Expr
    splits: Expr
    end: Expr
    seen: Expr  # the key after the last one that the token sees
    start_of: Callable[[Expr], Expr]  # a step's first key


def attend_entries_program(heads: Heads, settings: Settings, arch: str) -> Program:
    """The compressed branch. It leaves its scores in `all_scores`, for the choice of blocks."""
    tokens, rows, sequences, entries = T.dynamic("tokens, rows, sequences, entries")
    all_splits, columns = T.dynamic("all_splits, columns")

    @T.prim_func
    def nsa_attend_entries(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((sequences, entries, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((sequences, entries, heads.kv, heads.dim), heads.dtype),
        token_info: T.Tensor((rows, INFO_COLUMNS), T.int32),
        scale: T.float32,
        splits: T.int32,
        all_scores: T.Tensor((tokens, heads.query, columns), T.float32),
        split_stats: T.Tensor((tokens, heads.query, all_splits, 2), T.float32),
        partials: T.Tensor((tokens, heads.query, all_splits, heads.dim), T.float32),
    ) -> None:
        with T.Kernel(heads.kv, splits, tokens, threads=_threads(heads)) as (kv_head, split, token):
            pdl_wait(arch)
            sequence = materialize(token_info[token, SEQUENCE])
            seen = materialize(Band.of_entries(settings).end(token_info[token, POSITION]))
            steps = materialize(T.ceildiv(seen, STEP_KEYS))
            work = _Split(token, kv_head, sequence, split, splits, steps, seen, _entries_start)
            _attend(work, heads, q, k, v, scale, all_scores, split_stats, partials, split)

    return nsa_attend_entries


def attend_tokens_program(heads: Heads, settings: Settings, arch: str) -> Program:
    """The selected branch in the first `selected_splits`, and the sliding one in the others."""
    tokens, rows, sequences, capacity = T.dynamic("tokens, rows, sequences, capacity")
    all_splits = T.dynamic("all_splits")
    block_steps = settings.block_size // STEP_KEYS

    @T.prim_func
    def nsa_attend_tokens(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((sequences, capacity, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((sequences, capacity, heads.kv, heads.dim), heads.dtype),
        token_info: T.Tensor((rows, INFO_COLUMNS), T.int32),
        scale: T.float32,
        compressed_splits: T.int32,
        selected_splits: T.int32,
        sliding_splits: T.int32,
        block_indices: T.Tensor((tokens, heads.kv, settings.topk), T.int32),
        split_stats: T.Tensor((tokens, heads.query, all_splits, 2), T.float32),
        partials: T.Tensor((tokens, heads.query, all_splits, heads.dim), T.float32),
    ) -> None:
        grid = heads.kv, selected_splits + sliding_splits, tokens
        with T.Kernel(*grid, threads=_threads(heads)) as (kv_head, split, token):
            pdl_wait(arch)
            sequence, end = map(
                materialize, (token_info[token, SEQUENCE], token_info[token, POSITION] + 1)
            )
            slides = split >= selected_splits
            begin = materialize(T.max(end - 1 - settings.window_size, 0))
            blocks = T.min(T.ceildiv(end, settings.block_size), settings.topk)
            start_of = functools.partial(
                _tokens_start, block_indices, (token, kv_head), block_steps, slides, begin
            )
            work = _Split(
                token=token,
                kv_head=kv_head,
                sequence=sequence,
                first=materialize(T.Select(slides, split - selected_splits, split)),
                splits=materialize(T.Select(slides, sliding_splits, selected_splits)),
                end=materialize(
                    T.Select(slides, T.ceildiv(end - begin, STEP_KEYS), blocks * block_steps)
                ),
                seen=end,
                start_of=start_of,
            )
            _attend(
                work, heads, q, k, v, scale, None, split_stats, partials, compressed_splits + split
            )

    return nsa_attend_tokens


def _entries_start(step: Expr) -> Expr:
    return step * STEP_KEYS


def _tokens_start(
    block_indices: Buffer,
    row: Index,
    block_steps: int,
    slides: Expr,
    window_start: Expr,
    step: Expr,
) -> Expr:
    block = block_indices[(*row, T.min(step // block_steps, block_indices.shape[2] - 1))]
    return T.Select(
        slides,
        window_start + step * STEP_KEYS,
        (block * block_steps + step % block_steps) * STEP_KEYS,
    )


def _threads(heads: Heads) -> int:
    return 32 * ceil_div(heads.group, 16)


def _locate_heads(work: _Split, group: int) -> tiles.Locate:
    return lambda row: ((work.token, work.kv_head * group + row), row < group)


@dataclass(frozen=True)
class _Keys:
    work: _Split
    upcoming: Buffer
    sources: tuple[Buffer, Buffer]
    staged: tuple[Buffer, Buffer]
    threads: int

    @inline
    def fetch_upcoming(self, stage: Expr) -> None:
        if self.upcoming[0] < self.work.end:
            first = materialize(self.work.start_of(self.upcoming[0]))
            count = materialize(self.work.seen - first)
            locate = locate_keys(first, count, self.work.kv_head, self.work.sequence)
            for source, staged in zip(self.sources, self.staged, strict=True):
                tiles.fetch(source, locate, staged, stage, self.threads)


@T.macro
def _attend(
    work: _Split,
    heads: Heads,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    scale: Expr,
    all_scores: Buffer | None,
    split_stats: Buffer,
    partials: Buffer,
    split: Expr,
) -> None:
    softmax.fast_exponentials()
    threads = _threads(heads)
    rows = threads // 2
    q_tile = tiles.operand(1, rows, heads.dim, heads.dtype)
    k_tiles = tiles.operand(2, STEP_KEYS, heads.dim, heads.dtype)
    v_tiles = tiles.operand(2, STEP_KEYS, heads.dim, heads.dtype)
    scores, values = tiles.accumulator(rows, STEP_KEYS), tiles.accumulator(rows, heads.dim)
    probabilities = T.alloc_fragment((rows, STEP_KEYS), heads.dtype)
    upcoming = T.alloc_local((1,), T.int32)
    locate = _locate_heads(work, heads.group)

    upcoming[0] = work.first
    tiles.fetch(q, locate, q_tile, 0, threads)
    keys = _Keys(work, upcoming, (k, v), (k_tiles, v_tiles), threads)
    pipeline = tiles.start_pipeline(_TILES, k_tiles, keys.fetch_upcoming)
    state = softmax.start(materialize(scale * LOG2_E))
    T.clear(values)
    while upcoming[0] < work.end:
        first_key = materialize(work.start_of(upcoming[0]))
        upcoming[0] += work.splits
        pipeline.begin_step()
        tiles.start_dots(q_tile[0, :, :], k_tiles[pipeline.stage, :, :], scores, _TILES)
        if all_scores is not None:
            _store_rows(scores, all_scores, locate, (), first_key)
        softmax.update(state, scores, [(T.int32(0), work.seen - first_key)] * 2)
        softmax.rescale_output(state, values)
        T.copy(scores, probabilities)
        tiles.start_gemm(probabilities, v_tiles[pipeline.stage, :, :], values, _TILES)
        pipeline.end_step()

    tiles.await_fetches(_TILES)  # if there was no step, the queries are still in flight
    _store_rows(values, partials, locate, (split,), 0)
    total = T.alloc_var(T.float32)
    for half in HALVES:
        total = state.partial_sum[half]
        sum_over_lanes(total, 4)
        index, exists = locate(own_row(half))
        if exists & tiles.is_first_in_quad():
            split_stats[(*index, split, ROW_MAX)] = state.row_max[half]
            split_stats[(*index, split, ROW_SUM)] = total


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
