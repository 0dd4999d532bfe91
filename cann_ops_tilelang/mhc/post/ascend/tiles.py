"""A tile is some channels of all of a token's rows, in UB. The maths here runs in `T.SimdVF`."""

from collections.abc import Callable

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    below,
    hardware_loop,
    materialize,
)
from cann_ops_tilelang._ascend.floats import load_floats, store_floats
from cann_ops_tilelang.mhc.post.form import Form

# Two stages of the backward pass with eight streams take 210 of UB's 248 KiB.
STAGES, _ROW_BYTES = 2, 4096

# Of a core's 32 vector registers, those that may hold weights and sums throughout a loop.
_REGISTERS = 24
_COMB = 8  # where `comb` starts among a token's weights, as a DMA needs 32-byte alignment

# From an input row and an output row to the index of their weight among a token's weights.
WeightIndex = Callable[[int, int], int]
# A buffer and a row of it, for each row of a tile. `x` and the streams have separate buffers,
# since they may differ in dtype.
TileRows = list[tuple[Buffer, int]]


class Tiling:
    """Cuts a row into the fewest tiles, of nearly equal width so as to balance the cores' work."""

    def __init__(self, form: Form, channels: Scalar) -> None:
        self.channels = channels
        self.count = T.ceildiv(channels, _max_width(form))
        self.pitch = materialize(T.ceildiv(channels, self.count * LANES) * LANES)

    def span(self, tile: Scalar) -> tuple[Scalar, Scalar]:
        """A tile's first channel, and how many it has."""
        first = materialize(tile * self.pitch)
        return first, materialize(T.min(self.pitch, self.channels - first))


def _max_width(form: Form) -> int:
    return _ROW_BYTES // (4 if form.has_fp32_rows else 2)


def alloc_x(form: Form) -> Buffer:
    return T.alloc_shared((STAGES, 1, _max_width(form)), form.x_dtype)


def alloc_streams(form: Form) -> Buffer:
    return T.alloc_shared((STAGES, form.streams, _max_width(form)), form.streams_dtype)


def rows_of(*buffers: Buffer | None) -> TileRows:
    return [
        (each, row) for each in buffers if each is not None for row in range(int(each.shape[1]))
    ]


def alloc_weights(streams: int) -> Buffer:
    """The stages for a token's `post` and `comb`, or for their gradients."""
    return T.alloc_shared((STAGES, _COMB * (1 + streams)), "float32")


def post_in(weights: Buffer, stage: Scalar, streams: int) -> Buffer:
    return weights[stage, :streams]


def comb_in(weights: Buffer, stage: Scalar, streams: int) -> Buffer:
    return weights[stage, _COMB : _COMB + streams**2]


def weight_index(streams: int, source: int, out: int) -> int:
    """Where the weight of a source in a new stream lies. Source 0 is `x`, then come the streams."""
    return _COMB + (source - 1) * streams + out if source else out


@T.macro
def mix(
    targets: TileRows,
    rows: TileRows,
    weights: Buffer,
    index_of: WeightIndex,
    stage: Scalar,
    width: Scalar,
) -> None:
    """`targets[t]` is the sum over `r` of `weights[index_of(r, t)] * rows[r]`."""
    terms, words = _each_row(rows), S.pset(32)
    for group in _groups(_each_row(targets), registers_each=len(terms) + 1):
        factors = S.alloc_local((len(group) * len(terms),), "float32")
        sums = S.alloc_local((len(group),), "float32")
        for k, target in tuple(enumerate(group)):
            for row in terms:
                factors[k * len(terms) + row] = S.vld(
                    weights[stage, index_of(row, target)], "BRC_B32"
                )
        for i in hardware_loop(T.ceildiv(width, LANES)):
            for row in terms:
                values = _widened(rows[row], stage, i)
                for k in tuple(range(len(group))):
                    if row == 0:
                        sums[k] = S.vmul(values, factors[k * len(terms)])
                    else:
                        S.vmula(sums[k], values, factors[k * len(terms) + row])
            for k, target in tuple(enumerate(group)):
                _store(targets[target], stage, i, sums[k], words)


@T.macro
def add_to_streams(
    targets: TileRows, sources: TileRows, weights: Buffer, stage: Scalar, width: Scalar
) -> None:
    """`mix` for the identity: `targets[t]` is `weights[t] * sources[0] + sources[1 + t]`."""
    streams, words = _each_row(targets), S.pset(32)
    factors = S.alloc_local((len(streams),), "float32")
    total = S.alloc_var("float32")
    for stream in streams:
        factors[stream] = S.vld(weights[stage, stream], "BRC_B32")
    for i in hardware_loop(T.ceildiv(width, LANES)):
        x = _widened(sources[0], stage, i)
        for stream in streams:
            total = _widened(sources[1 + stream], stage, i)
            S.vmula(total, x, factors[stream])
            _store(targets[stream], stage, i, total, words)


@T.macro
def add_dot_products(
    totals: Buffer,
    totals_stage: Scalar,
    sources: TileRows,
    grads: TileRows,
    stage: Scalar,
    tile: Scalar,
    width: Scalar,
) -> None:
    """Add each source's dot product with each row of `grads` to the gradient of their weight.

    `totals` is laid out like the weights. A token's first tile starts its sums from zero.
    """
    streams = len(_each_row(grads))
    zero = S.vdup(0.0, "float32")
    # In every tile but the first, lane 0 starts from the total so far and the others from zero.
    carried = S.vcmps(S.vci(0, "int32"), tile, below(0, 1), "lt")
    for group in _groups(_each_row(sources), registers_each=streams + 1):
        entries = [weight_index(streams, source, out) for source in group for out in range(streams)]
        sums = S.alloc_local((len(entries),), "float32")
        values = S.alloc_local((len(group),), "float32")
        for k, entry in tuple(enumerate(entries)):
            sums[k] = S.vsel(S.vld(totals[totals_stage, entry], "BRC_B32"), zero, carried)
        for i in hardware_loop(T.ceildiv(width, LANES)):
            inside = below(i * LANES, width)
            for k, source in tuple(enumerate(group)):
                values[k] = _widened(sources[source], stage, i, inside)
            for out in _each_row(grads):
                grad = _widened(grads[out], stage, i, inside)
                for k in tuple(range(len(group))):
                    S.vmula(sums[k * streams + out], values[k], grad)
        for k, entry in tuple(enumerate(entries)):
            S.vsts(totals[totals_stage, entry], S.vcadd(sums[k]), dist="ONEPT_B32")


def _each_row(rows: TileRows) -> tuple[int, ...]:
    return tuple(range(len(rows)))


def _groups(rows: tuple[int, ...], registers_each: int) -> tuple[tuple[int, ...], ...]:
    """Group the rows so that they take as few loops over the channels as the registers allow."""
    size = _REGISTERS // registers_each
    return tuple(rows[first : first + size] for first in range(0, len(rows), size))


def _widened(row: tuple[Buffer, int], stage: Scalar, step: Scalar, mask: Vector = None) -> Vector:
    """A row's `step`-th 64 values as FP32, and zero outside `mask`."""
    buffer, index = row
    return load_floats(buffer, (stage, index, step * LANES), mask)


def _store(
    row: tuple[Buffer, int], stage: Scalar, step: Scalar, sums: Vector, words: Vector
) -> Vector:
    buffer, index = row
    return store_floats(buffer, (stage, index, step * LANES), sums, words)
