"""The first GEMM, with the heads as its M and two octets of keys as its N.

    S[head, key] = sum over the columns of Q[head, column] * K[key, column]

A quad has one key of each octet, and its lanes read the same vectors of it as of the queries. A
quantised key goes into the MMAs as it is expanded, and is written back only for the second GEMM.
"""

from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, VECTOR, mma, tiles
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang._cuda.tiles import register
from cann_ops_tilelang.attention.mla.cuda import dequantize
from cann_ops_tilelang.attention.mla.cuda.few_heads.queries import (
    PANEL_VECTORS,
    STEPS,
    Queries,
    quad_lane,
    unpark,
)
from cann_ops_tilelang.attention.mla.cuda.keys import FP8_LINE_PANELS, Cache, fp8_vector
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM

# A lane has the scores of this many keys, for one head in each half.
OWN_KEYS = 4

_OCTETS = (0, 1)


def own_key(n: Expr) -> Expr:
    return tiles.own_column(n // 2, n % 2)


@dataclass(frozen=True)
class _Gemm:
    queries: Queries
    cache: Cache
    tile: Tile
    sums: Buffer  # an accumulator for each octet and step, so that no MMA waits for the one before

    @property
    def unscaled(self) -> Cache:
        """A `kv_scale` multiplies the scores and the output, which are far fewer than the keys."""
        return replace(self.cache, scale=T.float32(1))

    def accumulator(self, octet: int, step: int) -> int:
        return (octet * len(STEPS) + step) * 4

    def key_vector(self, vector: int, octet: int) -> Expr:
        panel, number = self.queries.place(vector)
        return self.tile.panel(panel).from_row(8 * octet).vector(mma.own_row(0), number)


@T.macro
def scores(queries: Queries, cache: Cache, tile: Tile, exchange: Buffer) -> Buffer:
    """`[halves, OWN_KEYS]`, the same in both warps. It holds a barrier, and expands the tile."""
    gemm = _Gemm(queries, cache, tile, T.alloc_local((len(_OCTETS) * len(STEPS) * 4,), T.float32))
    mma.clear(gemm.sums)
    if cache.format.quantized:
        _multiply_quantized(gemm)
    else:
        for vector in tuple(range(queries.rope_vector)):
            for octet in _OCTETS:
                _multiply(gemm, vector, octet, _read(gemm, vector, octet))
    if cache.dim > LATENT_DIM:
        unpark(queries)
        read = _read_quantized_rope if cache.format.quantized_rope else _read
        for octet in _OCTETS:
            _multiply(gemm, queries.rope_vector, octet, read(gemm, queries.rope_vector, octet))
    return _add_up(gemm, exchange)


@T.macro
def _read(gemm: _Gemm, vector: int, octet: int) -> Buffer:
    values = T.alloc_local((VECTOR,), T.bfloat16)
    for i in T.vectorized(VECTOR):
        values[i] = gemm.tile.vectors[gemm.key_vector(vector, octet), i]
    return values


@T.macro
def _multiply(gemm: _Gemm, vector: int, octet: int, values: Buffer) -> None:
    for step in STEPS:
        a = gemm.queries.registers, gemm.queries.operand(vector, step)
        mma.mma_sync(*a, values, 4 * step, gemm.sums, gemm.accumulator(octet, step))


@T.macro
def _multiply_quantized(gemm: _Gemm) -> None:
    """A quad expands a key's line of E4M3 values at a time, and reads the next one meanwhile."""
    layout, columns = gemm.cache.format, gemm.queries.columns
    scales = [_read_scales(gemm, octet) for octet in _OCTETS]
    if layout.scale_group > 0:
        # Both warps' scales lie where the first will write back.
        T.sync_threads()
    lines = [(line, octet) for line in range(columns.count // FP8_LINE_PANELS) for octet in _OCTETS]
    packed = [_read_line(gemm, *lines[0])]
    for n, (line, octet) in enumerate(lines):
        packed = packed + [_read_line(gemm, *each) for each in lines[n + 1 : n + 2]]
        T.sync_warp()
        for panel in tuple(range(line * FP8_LINE_PANELS, (line + 1) * FP8_LINE_PANELS)):
            for number in tuple(range(PANEL_VECTORS)):
                floats = dequantize.to_floats(packed[n], panel % FP8_LINE_PANELS, number, HOPPER)
                values = dequantize.scaled(
                    floats, dequantize.scale_of(gemm.unscaled, scales[octet], panel)
                )
                _write_back(gemm, PANEL_VECTORS * panel + number, octet, values)
                _multiply(gemm, PANEL_VECTORS * panel + number, octet, values)


def _read_scales(gemm: _Gemm, octet: int) -> Buffer | None:
    layout, columns, key = gemm.cache.format, gemm.queries.columns, mma.own_row(octet)
    if layout.uses_kv_scale:
        return None
    return dequantize.read_scales(layout, gemm.tile, columns.first, columns.count, key)


@T.macro
def _read_line(gemm: _Gemm, line: int, octet: int) -> Buffer:
    """The bytes of the lane's vectors in the line's two panels."""
    own, words = gemm.tile.panel(gemm.queries.columns.first), gemm.tile.as_floats()
    packed = T.alloc_local((FP8_LINE_PANELS, PANEL_VECTORS, 2), T.float32)
    for panel in tuple(range(FP8_LINE_PANELS)):
        source = fp8_vector(own, mma.own_row(octet), line, 4 * panel + quad_lane())
        for i in T.vectorized(4):
            packed[panel, i // 2, i % 2] = words[source, i]
    return packed


@T.macro
def _write_back(gemm: _Gemm, vector: int, octet: int, values: Buffer) -> None:
    """If the last warp's last panel holds RoPE values, those replace the `values` instead."""
    columns, place = gemm.queries.columns, gemm.key_vector(vector, octet)
    last_warps_panel = columns.of_last_team.first + vector // PANEL_VECTORS
    if last_warps_panel * PANEL >= gemm.cache.format.latent_dim and columns.has_rope:
        for i in T.vectorized(VECTOR):
            values[i] = gemm.tile.vectors[place, i]
    else:
        for i in T.vectorized(VECTOR):
            gemm.tile.vectors[place, i] = values[i]


@T.macro
def _read_quantized_rope(gemm: _Gemm, vector: int, octet: int) -> Buffer:
    panel, number = gemm.queries.place(vector)
    packed, words = T.alloc_local((1, 1, 2), T.float32), gemm.tile.as_floats()
    source = fp8_vector(gemm.tile.panel(panel), mma.own_row(octet), 0, number >> 1)
    for i in T.vectorized(2):
        packed[0, 0, i] = words[source, (number & 1) * 2 + i]
    return dequantize.scaled(dequantize.to_floats(packed, 0, 0, HOPPER), gemm.unscaled.scale)


@T.macro
def _add_up(gemm: _Gemm, exchange: Buffer) -> Buffer:
    """Sum over the two steps, and then with the same lane of the other warp."""
    queries, thread = gemm.queries, T.get_thread_binding()
    total = T.alloc_local((queries.halves, OWN_KEYS), T.float32)
    other = T.alloc_local((OWN_KEYS,), T.float32)
    for half in tuple(range(queries.halves)):
        for n in tuple(range(OWN_KEYS)):
            first, second = (
                gemm.accumulator(n // 2, step) + register(queries.result_half(half, step), 0, n % 2)
                for step in STEPS
            )
            total[half, n] = gemm.sums[first] + gemm.sums[second]
        for n in T.vectorized(OWN_KEYS):
            exchange[half, thread, n] = total[half, n]
    T.sync_threads()
    for half in tuple(range(queries.halves)):
        for n in T.vectorized(OWN_KEYS):
            other[n] = exchange[half, thread ^ 32, n]
        for n in T.unroll(OWN_KEYS):
            total[half, n] += other[n]
            if gemm.cache.format.uses_kv_scale:
                total[half, n] *= gemm.cache.scale
    return total
