"""Gathers rows into tiles: keys from a cache, and the heads of a query."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, l2, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, pinned
from cann_ops_tilelang.attention.mla.cache import GROUP, LATENT_DIM, ROPE_DIM, SCALES_AT
from cann_ops_tilelang.attention.mla.cuda.panels import PANEL, ROW_LANES, Cores, Tile

ROPE_PANEL = LATENT_DIM // PANEL
GROUPS = LATENT_DIM // GROUP


def cache_parameters(quantized: bool) -> tuple[Callable[[], Buffer], ...]:
    """These make the annotations of the latent values and of the RoPE values."""
    rows, dtype = T.dynamic("pages, page_size"), T.uint8 if quantized else T.bfloat16

    def parameter(name: str) -> Buffer:
        strides = T.dynamic(f"{name}_page_stride, {name}_row_stride", T.int64)
        return T.StridedTensor((*rows, T.dynamic(f"{name}_width")), (*strides, 1), dtype)

    return partial(parameter, "latent"), partial(parameter, "rope")


def heads_parameter(name: str, tokens: Expr, heads: Expr, dim: int) -> Buffer:
    strides = T.dynamic(f"{name}_token_stride, {name}_head_stride", T.int64)
    return T.StridedTensor((tokens, heads, dim), (*strides, 1), T.bfloat16)


def row_lane() -> Expr:
    """Eight consecutive threads copy a row, a panel at a time."""
    return T.get_thread_binding() & (ROW_LANES - 1)


def rows_of_thread(rows: int, threads: int) -> tuple[Expr, ...]:
    first = T.get_thread_binding() >> 3
    return tuple(first + before for before in range(0, rows, threads // ROW_LANES))


@T.macro
def fetch_heads(
    source: Buffer, corner: tiles.Index, tile: Tile, heads: int, columns: int, threads: int
) -> None:
    """Start to copy a block of the last two axes, which L2 need not keep. Zeros stand past them."""
    first_head, first_column = corner[-2:]
    last_head, width = source.shape[-2] - 1, int(source.shape[-1])
    policy = pinned(l2.policy(T.bool(True)))
    for row in rows_of_thread(heads, threads):
        if row < heads:
            head = pinned(T.min(first_head + row, last_head))
            for panel in T.unroll(columns // PANEL):
                column = first_column + panel * PANEL
                index = *corner[:-2], head, T.min(column, width - PANEL) + row_lane() * VECTOR
                place = tile.panel(panel).vector(row, row_lane()), 0
                exists = (first_head + row <= last_head) & (column < width)
                l2.fetch(source, index, tile.vectors, place, exists, policy)


@T.macro
def await_fetches(cores: Cores) -> None:
    """A barrier, after which products see all that the CTA has fetched."""
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    cores.publish()
    T.sync_threads()


@dataclass(frozen=True)
class Cache:
    """The RoPE values are the end of a row of `rope`, which may be `latent` again."""

    latent: Buffer
    rope: Buffer
    dim: int

    @property
    def quantized(self) -> bool:
        return self.latent.dtype == T.uint8

    @property
    def slots(self) -> Expr:
        return self.latent.shape[0] * self.latent.shape[1]


@T.macro
def fetch(cache: Cache, slot: Expr, tile: Tile, row: Expr) -> None:
    """Start to copy a key, or zeros for the slot -1. E4M3 values land where `expand` reads them."""
    exists = slot >= 0
    number, page_size = T.cast(T.max(slot, 0), T.uint32), T.cast(cache.latent.shape[1], T.uint32)
    page = pinned(T.cast(number // page_size, T.int32))
    index = page, pinned(T.max(slot, 0) - page * cache.latent.shape[1])
    vector = 2 * VECTOR if cache.quantized else VECTOR
    for part in T.unroll(LATENT_DIM // (ROW_LANES * vector)):
        column = (part * ROW_LANES + row_lane()) * vector
        if cache.quantized:
            _copy(
                cache.latent, (*index, column), tile.vectors, _expanded(tile, row, part, 0), exists
            )
        else:
            place = tile.panel(part).vector(row, row_lane())
            _copy(cache.latent, (*index, column), tile.vectors, place, exists)
    if cache.dim > LATENT_DIM:
        column = cache.rope.shape[2] + (row_lane() - ROPE_DIM // VECTOR) * vector
        place = tile.panel(ROPE_PANEL).vector(row, row_lane())
        _copy(cache.rope, (*index, column), tile.vectors, place, exists)
    if cache.quantized:
        _copy(cache.latent, (*index, SCALES_AT), tile.vectors, _expanded(tile, row, 0, 1), exists)


def _copy(source: Buffer, index: tiles.Index, vectors: Buffer, place: Expr, exists: Expr) -> Expr:
    return l2.fetch_vector(source, index, vectors, (place, 0), exists)


def _expanded(tile: Tile, row: Expr, group: Expr, turn: int) -> Expr:
    """A thread's 16 bytes of a group become two vectors, and it writes one in each turn.

    A row's lanes span two panels, whose vectors of one number share their banks. So the lanes of
    the second panel take theirs in the other order.
    """
    second = row_lane() >> 2
    return tile.panel(2 * group + second).vector(row, (row_lane() & 3) * 2 + (second ^ turn))


@T.macro
def expand(tile: Tile, row: Expr) -> None:
    """Turn a fetched row into BF16, in place. A thread overwrites only what it has copied itself."""
    scales = T.alloc_local((VECTOR,), T.bfloat16)
    factors = T.view(scales, (GROUPS,), T.float32)
    packed = T.alloc_local((VECTOR,), T.bfloat16)
    codes = T.view(packed, (2 * VECTOR,), T.float8_e4m3fn)
    values = T.alloc_local((VECTOR,), T.float32)
    for i in T.vectorized(VECTOR):
        scales[i] = tile.vectors[_expanded(tile, row, 0, 1), i]
    for group in T.unroll(GROUPS):
        for turn in (0, 1):
            for i in T.vectorized(VECTOR // 2):
                half = (row_lane() >> 2) ^ turn
                packed[turn * 4 + i] = tile.vectors[_expanded(tile, row, group, 0), half * 4 + i]
        for turn in (0, 1):
            for i in T.vectorized(VECTOR):
                values[i] = codes[turn * VECTOR + i]
            for i in T.unroll(VECTOR):
                values[i] *= factors[group]
            for i in T.vectorized(VECTOR):
                tile.vectors[_expanded(tile, row, group, turn), i] = values[i]
