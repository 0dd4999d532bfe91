"""Gathers rows into tiles with cp.async: keys from a cache, and the heads of a query.

A row of a tile is eight panels of latent values and one of RoPE values, in BF16. A quantised key is
copied into that space as it is, and then dequantised in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, e4m3, has_fp8, l2
from cann_ops_tilelang._cuda.lists import Slot
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, CacheFormat

LATENT_PANELS = LATENT_DIM // PANEL
ROPE_PANEL = LATENT_PANELS

# Eight lanes copy a *line* of 128 bytes together. A line of E4M3 values becomes two panels of BF16.
_LINE_BYTES = ROW_LANES * 16
_FP8_LINE_PANELS = _LINE_BYTES // PANEL


def cache_parameters(cache_format: CacheFormat) -> tuple[Callable[[], Buffer], ...]:
    """Two functions, which make the annotations of a kernel's `latent` and `rope`."""
    rows, dtype = T.dynamic("pages, page_size"), T.uint8 if cache_format.quantized else T.bfloat16

    def parameter(name: str) -> Buffer:
        strides = T.dynamic(f"{name}_page_stride, {name}_row_stride", T.int64)
        return T.StridedTensor((*rows, T.dynamic(f"{name}_width")), (*strides, 1), dtype)

    return partial(parameter, "latent"), partial(parameter, "rope")


def heads_parameter(name: str, tokens: Expr, heads: Expr, dim: int | None = None) -> Buffer:
    """Without `dim`, its width is free."""
    strides = T.dynamic(f"{name}_token_stride, {name}_head_stride", T.int64)
    return T.StridedTensor(
        (tokens, heads, dim or T.dynamic(f"{name}_width")), (*strides, 1), T.bfloat16
    )


def row_lane() -> Expr:
    """Eight consecutive threads copy a row, a panel at a time."""
    return T.get_thread_binding() & (ROW_LANES - 1)


def rows_of_thread(rows: int, threads: int) -> tuple[Expr, ...]:
    """The rows that this thread helps to copy. In a short tile, one may lie past the last."""
    first = T.get_thread_binding() % threads // ROW_LANES
    return tuple(first + before for before in range(0, rows, threads // ROW_LANES))


@dataclass(frozen=True)
class TeamPanels:
    """The latent panels of a row that one of some teams handles. The last has RoPE's panel too."""

    team: Expr
    teams: int

    @property
    def count(self) -> int:
        return LATENT_PANELS // self.teams

    @property
    def first(self) -> Expr:
        return self.team * self.count

    @property
    def has_rope(self) -> Expr:
        return self.team == self.teams - 1


ALL_PANELS = TeamPanels(team=0, teams=1)


@dataclass(frozen=True)
class Heads:
    """Like `Cache`, for queries. With a `dim` of 512, `rope` is not read."""

    latent: Buffer
    rope: Buffer
    dim: int


@T.macro
def fetch_heads(
    source: Heads,
    query: Expr,
    first_head: Expr,
    tile: Tile,
    heads: int,
    threads: int,
    team_panels: TeamPanels,
) -> None:
    """Start to copy some heads of a query, which L2 need not keep. Rows past the last get zeros."""
    policy = materialize(l2.policy(T.bool(True)))
    for row in rows_of_thread(heads, threads):
        if row < heads:
            head = materialize(first_head + row)
            copy = partial(_copy_head, (query, head), row, policy)
            for n in T.unroll(team_panels.count):
                panel = team_panels.first + n
                copy(source.latent, panel * PANEL, tile.panel(panel))
            if source.dim > LATENT_DIM and team_panels.has_rope:
                copy(source.rope, source.rope.shape[2] - PANEL, tile.panel(ROPE_PANEL))


def _copy_head(
    index: Index, row: Expr, policy: Expr, source: Buffer, column: Expr, tile: Tile
) -> Expr:
    (query, head), heads = index, source.shape[1]
    start = query, T.min(head, heads - 1), column + row_lane() * VECTOR
    target = tile.vector(row, row_lane()), 0
    return l2.fetch(source, start, tile.vectors, target, head < heads, policy)


@dataclass(frozen=True)
class Cache:
    """The RoPE values are the end of a row of `rope`, which may be the same tensor as `latent`."""

    format: CacheFormat
    latent: Buffer
    rope: Buffer
    dim: int  # the columns of a key that are read, which are those of the queries
    # These two are `cache.divider` of the page size.
    page_factor: Expr
    page_shift: Expr
    read_once: Expr = None  # whether L2 should evict quantised keys first

    @property
    def slot_count(self) -> Expr:
        return self.latent.shape[0] * self.latent.shape[1]


@T.macro
def fetch(
    cache: Cache, slots: list[Slot], tile: Tile, rows: tuple[Expr, ...], team_panels: TeamPanels
) -> None:
    """Start to copy keys, or zeros for those skipped. Quantised rows then need `dequantize`.

    A quantised row's scales land in the first vector of the team's first panel.
    """
    own, quantized = tile.panel(team_panels.first), cache.format.quantized
    team_bytes = team_panels.count * PANEL * cache.latent.dtype.bytes
    # An eviction policy costs instructions, which only the shorter, quantised rows can afford.
    policy = materialize(l2.policy(cache.read_once)) if quantized else None
    copy = partial(_copy_vector, tile.vectors, policy)
    pages = [_page_of(cache, slot) for slot in slots]
    own_byte = team_panels.team * team_bytes + row_lane() * 16
    for row, slot, page in zip(rows, slots, pages, strict=True):
        address = _address(cache.latent, slot, page, own_byte)
        for line in tuple(range(team_bytes // _LINE_BYTES)):
            if quantized:
                copy(address, line * _LINE_BYTES, slot, _fp8_vector(own, row, line, row_lane()))
            else:
                copy(address, line * _LINE_BYTES, slot, own.panel(line).vector(row, row_lane()))
        if quantized and row_lane() == 0:
            scales_at = cache.format.scales_at
            copy(address, scales_at - team_panels.team * team_bytes, slot, own.vector(row, 0))
    if cache.dim > LATENT_DIM and team_panels.has_rope:
        rope_bytes = 2 * cache.format.rope_dim
        own_byte = cache.rope.shape[2] * cache.rope.dtype.bytes - rope_bytes + row_lane() * 16
        for row, slot, page in zip(rows, slots, pages, strict=True):
            address = _address(cache.rope, slot, page, own_byte)
            copy(address, 0, slot, tile.panel(ROPE_PANEL).vector(row, row_lane()))


def _wide(number: Expr) -> Expr:
    """Zero-extend 32 bits to 64. The product of two such numbers is one instruction."""
    return T.cast(T.cast(number, T.uint32), T.uint64)


def _page_of(cache: Cache, slot: Slot) -> Expr:
    product = _wide(slot.number) * _wide(cache.page_factor)
    return materialize(T.cast(product >> _wide(cache.page_shift), T.uint32))


def _address(source: Buffer, slot: Slot, page: Expr, byte: Expr) -> Expr:
    """The address of a byte of a key: `start + byte + slot * row_bytes + page * gap`.

    `gap` is what a page's stride adds to its rows. The warps that fetch have little time to spare,
    and this form takes three instructions for each key.
    """
    page_bytes, row_bytes = (T.cast(x * source.dtype.bytes, T.uint64) for x in source.strides[:2])
    gap = materialize(page_bytes - _wide(source.shape[1]) * _wide(row_bytes))
    start = T.call_extern(T.uint64, "(uint64_t)", T.access_ptr(source[0, 0, 0], "r", 1))
    base = materialize(start + _wide(byte))
    return materialize(_wide(slot.number) * _wide(row_bytes) + base + _wide(page) * gap)


def _copy_vector(
    vectors: Buffer, policy: Expr, address: Expr, further: Expr, slot: Slot, target: Expr
) -> Expr:
    source = T.call_extern("handle", "(const void*)", address + T.cast(further, T.uint64))
    return l2.fetch_from(source, vectors, (target, 0), slot.exists, policy)


def _fp8_vector(tile: Tile, row: Expr, line: Expr, number: Expr) -> Expr:
    """Where a vector of a line of E4M3 values lands: in the second of that line's two panels.

    The line stays in one row of the panel, or a copy would read each sector twice. Odd rows swap
    their halves, so that two rows are read without a bank conflict.
    """
    swap = row % 2 * (ROW_LANES // 2)
    return tile.panel(_FP8_LINE_PANELS * line + 1).start + row * ROW_LANES + (number ^ swap)


@T.macro
def dequantize(
    cache_format: CacheFormat,
    tile: Tile,
    rows: tuple[Expr, ...],
    team_panels: TeamPanels,
    arch: str,
) -> None:
    """Turn fetched rows into BF16, in place. Only this warp's lanes touch them.

    All reads come first, as each would otherwise wait behind the writes before it.
    """
    own, panels_per_scale = tile.panel(team_panels.first), cache_format.scale_group // PANEL
    team_scales = team_panels.count // panels_per_scale
    words = tile.as_floats()
    scales = T.alloc_local((len(rows), team_scales), T.float32)
    packed = T.alloc_local((len(rows), team_panels.count, 2), T.float32)
    fp8 = T.view(packed, (len(rows), team_panels.count, VECTOR), T.float8_e4m3fn)
    values = T.alloc_local((VECTOR,), T.float32)
    for n, row in enumerate(rows):
        for i in T.vectorized(team_scales):
            scales[n, i] = words[own.vector(row, 0), team_panels.team * team_scales + i]
        for panel in T.unroll(team_panels.count):
            number = panel % _FP8_LINE_PANELS * 4 + (row_lane() >> 1)
            for i in T.vectorized(2):
                source = _fp8_vector(own, row, panel // _FP8_LINE_PANELS, number)
                packed[n, panel, i] = words[source, (row_lane() & 1) * 2 + i]
    T.sync_warp()
    for n, row in enumerate(rows):
        for panel in T.unroll(team_panels.count):
            if has_fp8(arch):
                for i in T.vectorized(VECTOR):
                    values[i] = fp8[n, panel, i]
            else:
                e4m3.to_floats(
                    values, [T.reinterpret(packed[n, panel, i], T.uint32) for i in (0, 1)]
                )
            for i in T.unroll(VECTOR):
                values[i] *= scales[n, panel // panels_per_scale]
            for i in T.vectorized(VECTOR):
                tile.vectors[own.panel(panel).vector(row, row_lane()), i] = values[i]
