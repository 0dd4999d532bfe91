"""Gathers rows into tiles with cp.async: keys from a cache, and the heads of a query.

A row of a tile is eight or nine panels of BF16. A quantised key is copied into that space as it is,
for `dequantize.py` to expand in place. Eight lanes copy a *line* of 128 bytes together, and a line
of E4M3 values lands in the first of the two panels that it will fill:

    panel   0        1        2        3        4        5        6        7        8
    656   | line 0 | scales | line 1 |        | line 2 |        | line 3 |        | RoPE |
    584   | line 0 | scales | line 1 |        | line 2 |        | half   | RoPE   |
    576   | line 0 |        | line 1 |        | line 2 |        | line 3 |        | half |

Where two teams share a row, the second gets its own copy of the scales in panel 5.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, l2
from cann_ops_tilelang._cuda.lists import Slot
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    address_of,
    as_pointer,
    materialize,
    widen,
)
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, CacheFormat

LATENT_PANELS = LATENT_DIM // PANEL
ROPE_PANEL = LATENT_PANELS

_LINE_BYTES = ROW_LANES * 16
FP8_LINE_PANELS = _LINE_BYTES // PANEL

# A kernel that fetches from a format with tails needs this in its prelude, after `l2.PRELUDE`.
PRELUDE = """
__device__ __forceinline__ void fetch_tail(const void* target, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
      :: "r"((unsigned)__cvta_generic_to_shared(target)), "l"(source), "r"(bytes));
}
"""


def cache_parameters(
    cache_format: CacheFormat, prefix: str = ""
) -> tuple[Callable[[], Buffer], ...]:
    """Two functions, which make the annotations of a kernel's `latent` and `rope`.

    A second cache needs a `prefix`, which keeps its sizes apart from the first's.
    """
    rows = T.dynamic(f"{prefix}pages, {prefix}page_size")
    dtype = T.uint8 if cache_format.quantized else T.bfloat16

    def parameter(name: str) -> Buffer:
        strides = T.dynamic(f"{name}_page_stride, {name}_row_stride", T.int64)
        return T.StridedTensor((*rows, T.dynamic(f"{name}_width")), (*strides, 1), dtype)

    return partial(parameter, f"{prefix}latent"), partial(parameter, f"{prefix}rope")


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

    @property
    def of_last_team(self) -> "TeamPanels":
        """Its panels are constants, and no other team's lie further on."""
        return TeamPanels(self.teams - 1, self.teams)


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
    end_head: Expr = None,
) -> None:
    """Start to copy some heads of a query, which L2 need not keep.

    Rows from `end_head` on get zeros. By default that is the query's number of heads.
    """
    policy = materialize(l2.policy(T.bool(True)))
    for row in rows_of_thread(heads, threads):
        if row < heads:
            head = materialize(first_head + row)
            copy = partial(_copy_head, (query, head), end_head, row, policy)
            for n in T.unroll(team_panels.count):
                panel = team_panels.first + n
                copy(source.latent, panel * PANEL, tile.panel(panel))
            if source.dim > LATENT_DIM and team_panels.has_rope:
                copy(source.rope, source.rope.shape[2] - PANEL, tile.panel(ROPE_PANEL))


def _copy_head(
    index: Index, end_head: Expr, row: Expr, policy: Expr, source: Buffer, column: Expr, tile: Tile
) -> Expr:
    (query, head), heads = index, source.shape[1] if end_head is None else end_head
    start = query, T.min(head, heads - 1), column + row_lane() * VECTOR
    target = tile.vector(row, row_lane()), 0
    return l2.fetch(source, start, tile.vectors, target, head < heads, policy)


@dataclass(frozen=True)
class Cache:
    """`latent` is `cache.rows_of` the cache.

    In BF16, the RoPE values are the end of a row of `rope`, which may be the same tensor again.
    """

    format: CacheFormat
    latent: Buffer
    rope: Buffer
    dim: int  # the columns of a key that are read, which are those of the queries
    # These two are `cache.divider` of the page size.
    page_factor: Expr
    page_shift: Expr
    read_once: Expr = None  # whether L2 should evict quantised keys first
    scale: Expr = None  # of all values, if the format `uses_kv_scale`

    @property
    def slot_count(self) -> Expr:
        return self.latent.shape[0] * self.latent.shape[1]

    @property
    def reads_rope(self) -> bool:
        return self.dim > self.format.latent_dim


@T.macro
def fetch(
    cache: Cache, slots: list[Slot], tile: Tile, rows: tuple[Expr, ...], team_panels: TeamPanels
) -> None:
    """Start to copy keys, or zeros for those skipped. Quantised rows then need `dequantize`."""
    if cache.format.quantized:
        _fetch_quantized(cache, slots, tile, rows, team_panels)
    else:
        _fetch_bf16(cache, slots, tile, rows, team_panels)


@T.macro
def _fetch_bf16(
    cache: Cache, slots: list[Slot], tile: Tile, rows: tuple[Expr, ...], team_panels: TeamPanels
) -> None:
    own, copy = tile.panel(team_panels.first), partial(_copy_vector, tile.vectors, None)
    pages = [_page_of(cache, slot) for slot in slots]
    own_byte = team_panels.first * _LINE_BYTES + row_lane() * 16
    for row, slot, page in zip(rows, slots, pages, strict=True):
        address = _address(cache.latent, slot, page, own_byte)
        for line in tuple(range(team_panels.count)):
            copy(address, line * _LINE_BYTES, slot, own.panel(line).vector(row, row_lane()))
    if cache.reads_rope and team_panels.has_rope:
        own_byte = 2 * (cache.rope.shape[2] - cache.format.rope_dim) + row_lane() * 16
        for row, slot, page in zip(rows, slots, pages, strict=True):
            address = _address(cache.rope, slot, page, own_byte)
            copy(address, 0, slot, tile.panel(ROPE_PANEL).vector(row, row_lane()))


@T.macro
def _fetch_quantized(
    cache: Cache, slots: list[Slot], tile: Tile, rows: tuple[Expr, ...], team_panels: TeamPanels
) -> None:
    own, layout = tile.panel(team_panels.first), cache.format
    # An eviction policy costs instructions, which only these shorter rows can afford.
    copy = partial(_copy_vector, tile.vectors, materialize(l2.policy(cache.read_once)))
    first_byte, lines = team_panels.first * PANEL, team_panels.count // FP8_LINE_PANELS
    own_byte = first_byte + row_lane() * 16
    rope = tile.panel(layout.latent_dim // PANEL)
    last_teams_byte = team_panels.of_last_team.first * PANEL
    to_rope = layout.rope_at - last_teams_byte
    for row, slot in zip(rows, slots, strict=True):
        page = _page_of(cache, slot)
        address = _address(cache.latent, slot, page, own_byte)
        for line in tuple(range(lines)):
            is_whole = last_teams_byte + (line + 1) * _LINE_BYTES <= layout.latent_dim
            if is_whole or own_byte + line * _LINE_BYTES < layout.latent_dim:
                copy(address, line * _LINE_BYTES, slot, fp8_vector(own, row, line, row_lane()))
        if cache.reads_rope and team_panels.has_rope:
            if not layout.quantized_rope:
                copy(address, to_rope, slot, rope.vector(row, row_lane()))
            elif row_lane() * 16 < layout.rope_dim:
                copy(address, to_rope, slot, fp8_vector(rope, row, 0, row_lane()))
        if layout.scale_group > 0 and row_lane() == 0:
            if layout.tail_bytes > 0:
                _copy_tail(
                    tile.vectors, _tail_address(cache, slot, page), slot, scales_vector(own, row)
                )
            else:
                copy(address, layout.scales_at - first_byte, slot, scales_vector(own, row))


def fp8_vector(tile: Tile, row: Expr, line: Expr, number: Expr) -> Expr:
    """Where a vector of a line of E4M3 values lands.

    The line stays in one row of the panel, or a copy would read each sector twice. Odd rows swap
    their halves, so that two rows are read without a bank conflict.
    """
    swap = row % 2 * (ROW_LANES // 2)
    return tile.panel(FP8_LINE_PANELS * line).start + row * ROW_LANES + (number ^ swap)


def scales_vector(tile: Tile, row: Expr) -> Expr:
    return tile.panel(1).vector(row, 0)


@T.macro
def prefetch(cache: Cache, slot: Slot, part: Expr, parts: int) -> None:
    """Ask L2 for a quantised key. Each of `parts` threads asks for some of its lines."""
    layout, page = cache.format, _page_of(cache, slot)
    address, last = _address(cache.latent, slot, page, 0), cache.latent.shape[2] - 1
    if slot.exists:
        # A row need not start where a line of L2 does, so its last byte may be in one more.
        for first in tuple(range(0, layout.row_bytes // _LINE_BYTES + 2, parts)):
            l2.prefetch_at(address + widen(T.min((first + part) * _LINE_BYTES, last)))
        if layout.tail_bytes > 0 and part == parts - 1:
            l2.prefetch_at(_tail_address(cache, slot, page))


def _page_of(cache: Cache, slot: Slot) -> Expr:
    product = widen(slot.number) * widen(cache.page_factor)
    return materialize(T.cast(product >> widen(cache.page_shift), T.uint32))


def _address(source: Buffer, slot: Slot, page: Expr, byte: Expr, apart: int | None = None) -> Expr:
    """The address of a byte of a key: `start + byte + slot * row_bytes + page * gap`.

    `gap` is what a page's stride adds to its rows. The warps that fetch have little time to spare,
    and this form takes three instructions for each key. `apart` replaces the rows' own stride.
    """
    page_bytes, row_bytes = (T.cast(x * source.dtype.bytes, T.uint64) for x in source.strides[:2])
    row_bytes = row_bytes if apart is None else apart
    gap = materialize(page_bytes - widen(source.shape[1]) * widen(row_bytes))
    base = materialize(address_of(source) + widen(byte))
    return materialize(widen(slot.number) * widen(row_bytes) + base + widen(page) * gap)


def _tail_address(cache: Cache, slot: Slot, page: Expr) -> Expr:
    after_rows = cache.latent.shape[1] * cache.format.row_bytes
    return _address(cache.latent, slot, page, after_rows, cache.format.tail_bytes)


def _copy_vector(
    vectors: Buffer, policy: Expr, address: Expr, further: Expr, slot: Slot, target: Expr
) -> Expr:
    source = as_pointer(address + T.cast(further, T.uint64))
    return l2.fetch_from(source, vectors, (target, 0), slot.exists, policy)


def _copy_tail(vectors: Buffer, address: Expr, slot: Slot, target: Expr) -> Expr:
    pointers = T.access_ptr(vectors[target, 0], "r", VECTOR), as_pointer(address)
    return T.call_extern("handle", "fetch_tail", *pointers, T.Select(slot.exists, 8, 0))
