"""Brings a token's streams through UB a tile of channels at a time, for sums over all of them."""

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    below,
    materialize,
    on_pipe,
    short,
)
from cann_ops_tilelang._ascend.floats import load_floats

from .plan import Form

STAGES = 3
RESIDENT = 8192  # channels: UB keeps a row of up to so many, and a longer one is fetched again
_STAGE_BYTES = 32 * 1024

INPUTS, GAINS, FREE_MUTEX = 0, STAGES, STAGES + 1  # mutexes; the first has one for each stage


class Tiles:
    """`mix` has the weight of each stream in `x`, and the *gains* are the norm's weight."""

    def __init__(self, form: Form, residual: Buffer, mix: Buffer, gains: Buffer) -> None:
        self.residual, self.mix, self.gains = residual, mix, gains
        self.each, self.channels = tuple(range(form.streams)), residual.shape[2]
        self.pitch = _STAGE_BYTES // (form.itemsize * (4 if form.streams <= 4 else 8))
        self.count, self.resident = T.ceildiv(self.channels, self.pitch), RESIDENT // self.pitch
        self.residual_ub = T.alloc_shared((STAGES, form.streams, self.pitch), form.dtype)
        self.mix_ub = T.alloc_shared((STAGES, 8), "float32")
        self.gains_ub = T.alloc_shared((self.resident, self.pitch), "float32")
        self.fetches = T.alloc_var("int32", init=0)

    @property
    def stage(self) -> Scalar:
        """That of the last fetch."""
        return self.fetches[0] % STAGES

    def width(self, tile: Scalar) -> Scalar:
        return materialize(T.min(self.pitch, self.channels - tile * self.pitch))

    def columns(self, tile: Scalar, width: Scalar) -> slice:
        return slice(tile * self.pitch, tile * self.pitch + width)

    @inline
    def fetch(self, token: Scalar, tile: Scalar, width: Scalar) -> None:
        self.fetches[0] += 1
        with on_pipe("MTE2", INPUTS + self.stage):
            T.copy(self.mix[token, :], self.mix_ub[self.stage, : len(self.each)])
            columns = self.columns(tile, width)
            T.copy(self.residual[token, :, columns], self.residual_ub[self.stage, :, :width])

    @inline
    def fetch_gains(self, turn: Scalar, tile: Scalar, width: Scalar) -> None:
        if turn == 0 or self.channels > RESIDENT:
            with on_pipe("MTE2", GAINS):
                columns = self.columns(tile, width)
                T.copy(self.gains[columns], self.gains_ub[tile % self.resident, :width])

    def weight(self, stage: Scalar, stream: int) -> Vector:
        return S.vld(self.mix_ub[short(stage), stream], "BRC_B32")

    def values(self, stage: Scalar, stream: int, step: Scalar, mask: Vector = None) -> Vector:
        return load_floats(self.residual_ub, (short(stage), stream, step * LANES), mask)

    def gain(self, tile: Scalar, step: Scalar) -> Vector:
        return S.vld(self.gains_ub[tile % self.resident, step * LANES])


def carried(total: Buffer, tile: Scalar) -> Vector:
    """What a tile's sums start from: zeros, but after the first tile `total` in lane 0."""
    is_carrier = S.vcmps(S.vci(0, "int32"), tile, below(0, 1), "lt")
    return S.vsel(S.vld(total, "BRC_B32"), S.vdup(0.0, "float32"), is_carrier)
