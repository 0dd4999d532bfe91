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
from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, l2
from cann_ops_tilelang._cuda.lists import Slot
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile, lane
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
_SKIPPED = T.uint64(1 << 63)

# A kernel that fetches from a format with tails needs this in its prelude, after `l2.PRELUDE`.
PRELUDE = """
__device__ __forceinline__ void fetch_tail(const void* target, const void* source, int exists) {
  asm volatile("{.reg .pred zeros; setp.eq.s32 zeros, %2, 0;"
      "cp.async.ca.shared.global [%0], [%1], 8, zeros;}"
      :: "r"((unsigned)__cvta_generic_to_shared(target)), "l"(source), "r"(exists));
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

    @property
    def has_rope_tensor(self) -> bool:
        """Whether `rope` is read."""
        return self.reads_rope and not self.format.quantized


@T.macro
def fetch(
    cache: Cache, slots: list[Slot], tile: Tile, rows: tuple[Expr, ...], team_panels: TeamPanels
) -> None:
    """Start to copy BF16 keys, or zeros for those skipped. A thread has the slots of its rows."""
    copy, pages = _start_copies(cache, tile, team_panels), [_page_of(cache, slot) for slot in slots]
    targets = [copy.target(row) for row in rows]
    for target, slot, page in zip(targets, slots, pages, strict=True):
        _copy_row(copy, _address(cache.latent, slot, page, copy.own_byte), slot.exists, target)
    if cache.has_rope_tensor and team_panels.has_rope:
        for target, slot, page in zip(targets, slots, pages, strict=True):
            _copy_rope(copy, _rope_address(cache, slot, page, row_lane() * 16), slot.exists, target)


@T.macro
def locate(cache: Cache, slot: Slot, place: Buffer) -> None:
    """Leave in two 64-bit registers the address of a key's row, and that of its scales or RoPE.

    The first is negative if the key is skipped.
    """
    page = _page_of(cache, slot)
    place[0] = _address(cache.latent, slot, page, 0) | T.Select(slot.exists, T.uint64(0), _SKIPPED)
    if cache.format.scale_group > 0:
        place[1] = _scales_address(cache, slot, page)
    elif cache.has_rope_tensor:
        place[1] = _rope_address(cache, slot, page, 0)


def exists_at(address: Expr) -> Expr:
    return address < _SKIPPED


@T.macro
def fetch_located(
    cache: Cache, place: Buffer, tile: Tile, first: Expr, count: int, team_panels: TeamPanels
) -> None:
    """`fetch` in any format, of the `count` rows from `first` on, by one warp.

    Lane `row % 32` has a row's `place`, so the warp has worked out all its addresses at once.
    `cache` gives only the format and the policy. Quantised rows then need `dequantize`.
    """
    copy, rows = _start_copies(cache, tile, team_panels), rows_of_warp(first, count)
    addresses = [materialize(T.shfl_sync(place[0], row % 32)) for row in rows]
    # The swizzle repeats every eight rows, so all targets are constants away from two.
    two = [_Target(*map(materialize, copy.target(row)[:2])) for row in rows[:2]]
    targets = [two[n % 2]._replace(rows_on=n // 2 * 8) for n in range(len(rows))]
    for target, address in zip(targets, addresses, strict=True):
        _copy_row(copy, materialize(address + widen(copy.own_byte)), exists_at(address), target)
    if cache.format.scale_group > 0:
        own_row = first // 32 * 32 + lane()
        if own_row // count == first // count:
            _copy_scales(copy, place[1], exists_at(place[0]), own_row)
    elif cache.has_rope_tensor and team_panels.has_rope:
        ropes = [materialize(T.shfl_sync(place[1], row % 32)) for row in rows]
        for target, address, rope in zip(targets, addresses, ropes, strict=True):
            _copy_rope(copy, rope + widen(row_lane() * 16), exists_at(address), target)


def rows_of_warp(first: Expr, count: int) -> tuple[Expr, ...]:
    """The rows that this thread helps to copy, of those that its warp has."""
    return tuple(
        first + before + lane() // ROW_LANES for before in range(0, count, 32 // ROW_LANES)
    )


class _Target(NamedTuple):
    """The first vectors that a thread writes in a row, or in the one `rows_on` later."""

    latent: Expr
    rope: Expr
    rows_on: int = 0


@dataclass(frozen=True)
class _Copies:
    """Those of one thread into a tile."""

    cache: Cache
    tile: Tile
    team_panels: TeamPanels
    policy: Expr

    @property
    def own(self) -> Tile:
        return self.tile.panel(self.team_panels.first)

    @property
    def own_byte(self) -> Expr:
        """The first of a row that this thread copies."""
        return self.team_panels.first * (PANEL * self.cache.latent.dtype.bytes) + row_lane() * 16

    def target(self, row: Expr) -> _Target:
        def vector(tile: Tile, quantized: bool) -> Expr:
            return (
                fp8_vector(tile, row, 0, row_lane()) if quantized else tile.vector(row, row_lane())
            )

        layout = self.cache.format
        rope = self.tile.panel(layout.latent_dim // PANEL)
        return _Target(vector(self.own, layout.quantized), vector(rope, layout.quantized_rope))

    def vector(self, address: Expr, exists: Expr, target: Expr, rows_on: int = 0) -> Expr:
        source, further = as_pointer(address), rows_on * _LINE_BYTES
        return l2.fetch_from(source, self.tile.vectors, (target, 0), exists, self.policy, further)


def _start_copies(cache: Cache, tile: Tile, team_panels: TeamPanels) -> _Copies:
    # An eviction policy costs instructions, which only the shorter, quantised rows can afford.
    policy = materialize(l2.policy(cache.read_once)) if cache.format.quantized else None
    return _Copies(cache, tile, team_panels, policy)


@T.macro
def _copy_row(copy: _Copies, address: Expr, exists: Expr, target: _Target) -> None:
    """All of the team's part that `cache.latent` holds. `address` is that of `copy.own_byte`."""
    layout, team_panels, size = copy.cache.format, copy.team_panels, copy.cache.latent.dtype.bytes
    line_panels, end = _LINE_BYTES // (PANEL * size), layout.latent_dim * size
    last_teams_byte = team_panels.of_last_team.first * PANEL * size
    for line in tuple(range(team_panels.count // line_panels)):
        byte, rows_on = line * _LINE_BYTES, target.rows_on + line * line_panels * copy.tile.rows
        if last_teams_byte + byte + _LINE_BYTES <= end or copy.own_byte + byte < end:
            copy.vector(address + T.uint64(byte), exists, target.latent, rows_on)
    if layout.quantized and copy.cache.reads_rope and team_panels.has_rope:
        _copy_rope(copy, address + T.uint64(layout.rope_at - last_teams_byte), exists, target)


@T.macro
def _copy_rope(copy: _Copies, address: Expr, exists: Expr, target: _Target) -> None:
    layout = copy.cache.format
    if not layout.quantized_rope or row_lane() * 16 < layout.rope_dim:
        copy.vector(address, exists, target.rope, target.rows_on)


def _copy_scales(copy: _Copies, address: Expr, exists: Expr, row: Expr) -> Expr:
    target = scales_vector(copy.own, row)
    if not copy.cache.format.tail_bytes:
        return copy.vector(address, exists, target)
    pointers = T.access_ptr(copy.tile.vectors[target, 0], "r", VECTOR), as_pointer(address)
    return T.call_extern("handle", "fetch_tail", *pointers, T.cast(exists, T.int32))


def fp8_vector(tile: Tile, row: Expr, line: Expr, number: Expr) -> Expr:
    """Where a vector of a line of E4M3 values lands.

    The line stays in one row of the panel, or a copy would read each sector twice. Odd rows swap
    their halves, so that two rows are read without a bank conflict.
    """
    swap = row % 2 * (ROW_LANES // 2)
    return tile.panel(FP8_LINE_PANELS * line).start + row * ROW_LANES + (number ^ swap)


def scales_vector(tile: Tile, row: Expr) -> Expr:
    return tile.panel(1).vector(row, 0)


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


def _rope_address(cache: Cache, slot: Slot, page: Expr, byte: Expr) -> Expr:
    return _address(
        cache.rope, slot, page, 2 * (cache.rope.shape[2] - cache.format.rope_dim) + byte
    )


def _scales_address(cache: Cache, slot: Slot, page: Expr) -> Expr:
    layout = cache.format
    if not layout.tail_bytes:
        return _address(cache.latent, slot, page, layout.scales_at)
    after_rows = cache.latent.shape[1] * layout.row_bytes
    return _address(cache.latent, slot, page, after_rows, layout.tail_bytes)
