"""Gathers rows into tiles: keys from a cache, and the heads of a query."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, l2
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang.attention.mla.cache import GROUP, LATENT_DIM, ROPE_DIM, SCALES_AT
from cann_ops_tilelang.attention.mla.cuda.lists import Slot

ROPE_PANEL = LATENT_DIM // PANEL
_GROUP_PANELS = GROUP // PANEL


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
    """With fewer rows than the threads cover, some lie past the last."""
    first = T.get_thread_binding() % threads // ROW_LANES
    return tuple(first + before for before in range(0, rows, threads // ROW_LANES))


@dataclass(frozen=True)
class Share:
    """The panels of a row that one of `count` teams copies. The last has the RoPE values too."""

    index: Expr = 0
    count: int = 1

    @property
    def panels(self) -> int:
        return ROPE_PANEL // self.count

    @property
    def first(self) -> Expr:
        return self.index * self.panels

    @property
    def has_rope(self) -> Expr:
        return self.index == self.count - 1


@T.macro
def fetch_heads(
    source: Buffer,
    query: Expr,
    first_head: Expr,
    tile: Tile,
    heads: int,
    threads: int,
    share: Share,
) -> None:
    """Start to copy some heads of a query, which L2 need not keep. Zeros stand past the last."""
    policy = materialize(l2.policy(T.bool(True)))
    for row in rows_of_thread(heads, threads):
        if row < heads:
            head = materialize(first_head + row)
            copy = partial(_copy_head, source, (query, head), tile, row, policy)
            for panel in T.unroll(share.panels):
                copy(share.first + panel)
            if int(source.shape[2]) > LATENT_DIM and share.has_rope:
                copy(ROPE_PANEL)


def _copy_head(
    source: Buffer, index: Index, tile: Tile, row: Expr, policy: Expr, panel: Expr
) -> Expr:
    (query, head), heads = index, source.shape[1]
    start = query, T.min(head, heads - 1), panel * PANEL + row_lane() * VECTOR
    place = tile.panel(panel).vector(row, row_lane()), 0
    return l2.fetch(source, start, tile.vectors, place, head < heads, policy)


@dataclass(frozen=True)
class Cache:
    """The RoPE values are the end of a row of `rope`, which may be `latent` again."""

    latent: Buffer
    rope: Buffer
    dim: int
    divider: tuple[Expr, Expr]  # `cache.divider` of the page size
    read_once: Expr = None

    @property
    def quantized(self) -> bool:
        return self.latent.dtype == T.uint8

    @property
    def slots(self) -> Expr:
        return self.latent.shape[0] * self.latent.shape[1]


@T.macro
def fetch(
    cache: Cache, slots: list[Slot], tile: Tile, rows: tuple[Expr, ...], share: Share
) -> None:
    """Start to copy keys, or zeros for those skipped. A quantised row then needs `expand`."""
    own, part_bytes = tile.panel(share.first), ROW_LANES * 16
    share_bytes = share.panels * PANEL * cache.latent.dtype.bytes
    # A policy costs instructions, which only the shorter rows can afford.
    policy = materialize(l2.policy(cache.read_once)) if cache.quantized else None
    copy = partial(_copy_vector, tile.vectors, policy)
    pages = [_page_of(cache, slot) for slot in slots]
    own_bytes = share.index * share_bytes + row_lane() * 16
    for row, slot, page in zip(rows, slots, pages, strict=True):
        address = _address(cache.latent, slot, page, own_bytes)
        for part in tuple(range(share_bytes // part_bytes)):
            if cache.quantized:
                copy(address, part * part_bytes, slot, _codes(own, row, part, row_lane()))
            else:
                copy(address, part * part_bytes, slot, own.panel(part).vector(row, row_lane()))
        if cache.quantized and row_lane() == 0:
            copy(address, SCALES_AT - share.index * share_bytes, slot, own.vector(row, 0))
    if cache.dim > LATENT_DIM and share.has_rope:
        own_bytes = cache.rope.shape[2] * cache.rope.dtype.bytes - 2 * ROPE_DIM + row_lane() * 16
        for row, slot, page in zip(rows, slots, pages, strict=True):
            address = _address(cache.rope, slot, page, own_bytes)
            copy(address, 0, slot, tile.panel(ROPE_PANEL).vector(row, row_lane()))


def _wide(number: Expr) -> Expr:
    """The product of two such is one instruction."""
    return T.cast(T.cast(number, T.uint32), T.uint64)


def _page_of(cache: Cache, slot: Slot) -> Expr:
    factor, shift = cache.divider
    return materialize(T.cast(_wide(slot.number) * _wide(factor) >> _wide(shift), T.uint32))


def _address(source: Buffer, slot: Slot, page: Expr, byte: Expr) -> Expr:
    """Of a byte of a key. The warps that fetch have little time, so it takes three instructions."""
    page_bytes, row_bytes = (T.cast(x * source.dtype.bytes, T.uint64) for x in source.strides[:2])
    gap = materialize(page_bytes - _wide(source.shape[1]) * _wide(row_bytes))
    start = T.call_extern(T.uint64, "(uint64_t)", T.access_ptr(source[0, 0, 0], "r", 1))
    base = materialize(start + _wide(byte))
    return materialize(_wide(slot.number) * _wide(row_bytes) + base + _wide(page) * gap)


def _copy_vector(
    vectors: Buffer, policy: Expr, address: Expr, further: Expr, slot: Slot, place: Expr
) -> Expr:
    source = T.call_extern("handle", "(const void*)", address + T.cast(further, T.uint64))
    return l2.fetch_from(source, vectors, (place, 0), slot.exists, policy)


def _codes(tile: Tile, row: Expr, group: Expr, number: Expr) -> Expr:
    """A group's 128 bytes land in the second of its two panels.

    They stay in one row, or a copy would read each sector twice. Odd rows swap their halves, so
    that two rows are read without a bank conflict.
    """
    swap = row % 2 * (ROW_LANES // 2)
    return tile.panel(_GROUP_PANELS * group + 1).start + row * ROW_LANES + (number ^ swap)


@T.macro
def expand(tile: Tile, rows: tuple[Expr, ...], share: Share) -> None:
    """Turn fetched rows into BF16, in place. Only this warp's lanes touch them.

    All reads come first, as each would otherwise wait behind the writes before it.
    """
    own, groups = tile.panel(share.first), share.panels // _GROUP_PANELS
    words = tile.as_floats()
    scales = T.alloc_local((len(rows), groups), T.float32)
    read = T.alloc_local((len(rows), share.panels, 2), T.float32)
    codes = T.view(read, (len(rows), share.panels, VECTOR), T.float8_e4m3fn)
    values = T.alloc_local((VECTOR,), T.float32)
    for n, row in enumerate(rows):
        for i in T.vectorized(groups):
            scales[n, i] = words[own.vector(row, 0), share.index * groups + i]
        for panel in T.unroll(share.panels):
            number = panel % _GROUP_PANELS * 4 + (row_lane() >> 1)
            for i in T.vectorized(2):
                place = _codes(own, row, panel // _GROUP_PANELS, number)
                read[n, panel, i] = words[place, (row_lane() & 1) * 2 + i]
    T.sync_warp()
    for n, row in enumerate(rows):
        for panel in T.unroll(share.panels):
            for i in T.vectorized(VECTOR):
                values[i] = codes[n, panel, i]
            for i in T.unroll(VECTOR):
                values[i] *= scales[n, panel // _GROUP_PANELS]
            for i in T.vectorized(VECTOR):
                tile.vectors[own.panel(panel).vector(row, row_lane()), i] = values[i]
