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
from cann_ops_tilelang._ascend.narrowing import narrowed
from cann_ops_tilelang.mhc.form import Form

# Two stages of the backward pass with eight streams take 210 of UB's 248 KiB.
STAGES, _ROW_BYTES = 2, 4096

# Of a core's 32 vector registers, those that may hold weights and sums through a loop.
_REGISTERS = 24
_COMB = 8  # where `comb` follows `post` among a token's weights: a DMA starts at 32 bytes

Slot = Callable[[int, int], int]
Rows = list[tuple[Buffer, int]]  # `x` and the streams may differ in dtype, and so in their buffers


class Tiling:
    """Cuts a row into the fewest tiles. They are near equal, so that the cores' shares are."""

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


def rows_of(*buffers: Buffer | None) -> Rows:
    return [
        (each, row) for each in buffers if each is not None for row in range(int(each.shape[1]))
    ]


def alloc_weights(streams: int) -> Buffer:
    """Room for a token's `post` and `comb`, or for their gradients."""
    return T.alloc_shared((STAGES, _COMB * (1 + streams)), "float32")


def post_part(weights: Buffer, stage: Scalar, streams: int) -> Buffer:
    return weights[stage, :streams]


def comb_part(weights: Buffer, stage: Scalar, streams: int) -> Buffer:
    return weights[stage, _COMB : _COMB + streams**2]


def weight_slot(streams: int, source: int, out: int) -> int:
    """Where the weight of a source in a new stream lies. Source 0 is `x`, then come the streams."""
    return _COMB + (source - 1) * streams + out if source else out


@T.macro
def mix(
    targets: Rows, rows: Rows, weights: Buffer, slot: Slot, stage: Scalar, width: Scalar
) -> None:
    """`targets[t]` is the sum over `r` of `weights[slot(r, t)] * rows[r]`."""
    terms, words = _each_row(rows), S.pset(32)
    for group in _groups(_each_row(targets), registers_each=len(terms) + 1):
        factors = S.alloc_local((len(group) * len(terms),), "float32")
        sums = S.alloc_local((len(group),), "float32")
        for k, target in tuple(enumerate(group)):
            for row in terms:
                factors[k * len(terms) + row] = S.vld(weights[stage, slot(row, target)], "BRC_B32")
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
    targets: Rows, sources: Rows, weights: Buffer, stage: Scalar, width: Scalar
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
    sources: Rows,
    grads: Rows,
    stage: Scalar,
    tile: Scalar,
    width: Scalar,
) -> None:
    """Add each source's dot product with each row of `grads` to its slot. Tile 0 starts at zero."""
    streams = len(_each_row(grads))
    zero = S.vdup(0.0, "float32")
    # After the first tile, one lane takes the total so far.
    carried = S.vcmps(S.vci(0, "int32"), tile, below(0, 1), "lt")
    for group in _groups(_each_row(sources), registers_each=streams + 1):
        slots = [weight_slot(streams, source, out) for source in group for out in range(streams)]
        sums = S.alloc_local((len(slots),), "float32")
        values = S.alloc_local((len(group),), "float32")
        for k, slot in tuple(enumerate(slots)):
            sums[k] = S.vsel(S.vld(totals[totals_stage, slot], "BRC_B32"), zero, carried)
        for i in hardware_loop(T.ceildiv(width, LANES)):
            inside = below(i * LANES, width)
            for k, source in tuple(enumerate(group)):
                values[k] = _widened(sources[source], stage, i, inside)
            for out in _each_row(grads):
                grad = _widened(grads[out], stage, i, inside)
                for k in tuple(range(len(group))):
                    S.vmula(sums[k * streams + out], values[k], grad)
        for k, slot in tuple(enumerate(slots)):
            S.vsts(totals[totals_stage, slot], S.vcadd(sums[k]), dist="ONEPT_B32")


def _each_row(rows: Rows) -> tuple[int, ...]:
    return tuple(range(len(rows)))


def _groups(rows: tuple[int, ...], registers_each: int) -> tuple[tuple[int, ...], ...]:
    """The rows, in as few loops over the channels as the registers allow."""
    size = _REGISTERS // registers_each
    return tuple(rows[first : first + size] for first in range(0, len(rows), size))


def _widened(row: tuple[Buffer, int], stage: Scalar, step: Scalar, mask: Vector = None) -> Vector:
    """A row's `step`-th 64 values as FP32, and zero outside `mask`."""
    buffer, index = row
    address = buffer[stage, index, step * LANES]
    if buffer.dtype != "float32":
        return S.vcvt(S.vld(address, "UNPK_B16"), "float32", mask)
    return S.vld(address) if mask is None else S.vsel(S.vld(address), S.vdup(0.0, "float32"), mask)


def _store(
    row: tuple[Buffer, int], stage: Scalar, step: Scalar, sums: Vector, words: Vector
) -> Vector:
    buffer, index = row
    address = buffer[stage, index, step * LANES]
    if buffer.dtype == "float32":
        return S.vsts(address, sums, words)
    return S.vsts(address, narrowed(sums, str(buffer.dtype)), words, "PK_B32")
