"""Expands the quantised rows that `keys.py` has left in a tile to BF16, in place.

    key = bf16(e4m3 * scale)

The eight lanes that fetched a row also expand it, so only their warp has to synchronise. Each lane
reads eight bytes for each panel, and writes one vector.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, e4m3, has_fp8
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.mla.cuda.keys import (
    FP8_LINE_PANELS,
    ROPE_PANEL,
    Cache,
    TeamPanels,
    fp8_vector,
    row_lane,
    scales_vector,
)
from cann_ops_tilelang.attention.mla.formats import CacheFormat

_BF16_MANTISSA_BITS = 7


@dataclass(frozen=True)
class _Part:
    """Some panels of a tile, from panel `first` on."""

    cache: Cache
    tile: Tile
    first: Expr
    is_quantized: tuple[Expr, ...]  # for each of them
    arch: str

    @property
    def count(self) -> int:
        return len(self.is_quantized)

    @property
    def own(self) -> Tile:
        return self.tile.panel(self.first)


@T.macro
def dequantize(
    cache: Cache,
    tile: Tile,
    rows: tuple[Expr, ...],
    team_panels: TeamPanels,
    at_once: int,
    arch: str,
) -> None:
    """The warp's copies must have landed. `at_once` rows are held in registers at a time."""
    latent = _Part(cache, tile, team_panels.first, _are_latent(cache.format, team_panels), arch)
    for first in tuple(range(0, len(rows), at_once)):
        _expand_rows(latent, rows[first : first + at_once])
    if cache.format.quantized_rope and cache.reads_rope and team_panels.has_rope:
        _expand_rows(_Part(cache, tile, ROPE_PANEL, (True,), arch), rows)


def _are_latent(layout: CacheFormat, team_panels: TeamPanels) -> tuple[Expr, ...]:
    """A constant for each panel, unless the teams differ there."""
    end, furthest = layout.latent_dim // PANEL, team_panels.of_last_team.first
    return tuple(
        furthest + n < end or team_panels.first + n < end for n in range(team_panels.count)
    )


@T.macro
def _expand_rows(part: _Part, rows: tuple[Expr, ...]) -> None:
    """All reads come first, as each would otherwise wait behind the writes before it."""
    layout, words = part.cache.format, part.tile.as_floats()
    packed = T.alloc_local((len(rows), part.count, 2), T.float32)
    scales = [
        None if layout.uses_kv_scale else read_scales(layout, part.own, part.first, part.count, row)
        for row in rows
    ]
    for n, row in enumerate(rows):
        for panel in tuple(range(part.count)):
            number = panel % FP8_LINE_PANELS * 4 + (row_lane() >> 1)
            source = fp8_vector(part.own, row, panel // FP8_LINE_PANELS, number)
            for i in T.vectorized(2):
                packed[n, panel, i] = words[source, (row_lane() & 1) * 2 + i]
    T.sync_warp()
    for n, row in enumerate(rows):
        for panel in tuple(range(part.count)):
            values = to_floats(packed, n, panel, part.arch)
            vector = scaled(values, scale_of(part.cache, scales[n], panel))
            if part.is_quantized[panel]:
                for i in T.vectorized(VECTOR):
                    part.tile.vectors[part.own.panel(panel).vector(row, row_lane()), i] = vector[i]


@T.macro
def read_scales(
    layout: CacheFormat, tile: Tile, first_panel: Expr, panels: int, row: Expr
) -> Buffer:
    """The words that hold the scales of some panels of a row, from the copy that `tile` has."""
    panels_per_word = 4 // layout.scale_bytes * layout.scale_group // PANEL
    first = first_panel // panels_per_word
    scales = T.alloc_local((panels // panels_per_word,), T.float32)
    words = tile.as_floats()
    for i in T.vectorized(scales.shape[0]):
        scales[i] = words[scales_vector(tile, row), first + i]
    return scales


@T.macro
def to_floats(packed: Buffer, n: int, panel: int, arch: str) -> Buffer:
    values = T.alloc_local((VECTOR,), T.float32)
    if has_fp8(arch):
        fp8 = T.view(packed, (*packed.shape[:2], VECTOR), T.float8_e4m3fn)
        for i in T.vectorized(VECTOR):
            values[i] = fp8[n, panel, i]
    else:
        e4m3.to_floats(values, [T.reinterpret(packed[n, panel, i], T.uint32) for i in (0, 1)])
    return values


def scale_of(cache: Cache, scales: Buffer | None, panel: int) -> Expr:
    """In BF16 if it is a power of two, and otherwise in FP32."""
    layout = cache.format
    if scales is None:
        return cache.scale
    group = panel * PANEL // layout.scale_group
    if layout.scale_bytes == 4:
        return scales[group]
    exponent = T.reinterpret(scales[group // 4], T.uint32) >> group % 4 * 8 & 0xFF
    return T.reinterpret(T.cast(exponent << _BF16_MANTISSA_BITS, T.uint16), T.bfloat16)


@T.macro
def scaled(values: Buffer, scale: Expr) -> Buffer:
    """E4M3 is exact in BF16. If the scale is too, one instruction multiplies two values."""
    vector, factor = T.alloc_local((VECTOR,), T.bfloat16), materialize(scale)
    if scale.dtype == T.float32:
        for i in T.unroll(VECTOR):
            values[i] *= factor
    for i in T.vectorized(VECTOR):
        vector[i] = values[i]
    if scale.dtype == T.bfloat16:
        for i in T.vectorized(VECTOR):
            vector[i] *= factor
    return vector
