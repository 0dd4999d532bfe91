"""The layer's input. For each token and channel `c`:

    s[c] = sum over i of mix[i] * residual[i, c], rounded to the streams' dtype
    x[c] = s[c] / sqrt(mean(s²) + rms_eps) * gains[c], or s[c] without a norm

A token stays on one vector core, whose pipes work on consecutive tiles:

    residual, mix   GM -MTE2-> UB          tiles n + 1 and n + 2
    s               UB -V-> UB             tile n
    x               UB -V-> UB -MTE3-> GM  after the token's last tile
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.floats import load_floats, store_floats
from cann_ops_tilelang._jit.programs import Program

from .copies import write
from .lanes import flat_parameter, inverse_rms
from .plan import Form
from .tiles import FREE_MUTEX, GAINS, INPUTS, RESIDENT, Tiles, carried

_OUTPUTS = FREE_MUTEX  # a mutex for each of two stages


class _Mixer:
    def __init__(self, tiles: Tiles, x: Buffer) -> None:
        self.tiles, self.x = tiles, x
        self.sums = T.alloc_shared((tiles.resident, tiles.pitch), x.dtype)
        self.squares = T.alloc_shared((8,), "float32")
        self.out = T.alloc_shared((2, tiles.pitch), x.dtype)

    @inline
    def plain(self, turn: Scalar, token: Scalar) -> None:
        tiles = self.tiles
        for tile in T.serial(tiles.count):
            width, slot = tiles.width(tile), (turn * tiles.count + tile) % 2
            tiles.fetch(token, tile, width)
            stage = tiles.stage
            with on_pipe("V", INPUTS + stage, _OUTPUTS + slot), T.SimdVF():
                self._mix(stage, self.out, slot, width)
            self._write(slot, token, tile, width)

    @inline
    def normed(self, turn: Scalar, token: Scalar, per_channel: Scalar, rms_eps: Scalar) -> None:
        tiles = self.tiles
        for tile in T.serial(tiles.count):
            width = tiles.width(tile)
            self._sum(token, tile, width)
            with T.SimdVF():
                self._add_squares(tile, width)
        for tile in T.serial(tiles.count):
            width, slot = tiles.width(tile), (turn * tiles.count + tile) % 2
            if tiles.channels > RESIDENT:
                self._sum(token, tile, width)
            tiles.fetch_gains(turn, tile, width)
            with on_pipe("V", GAINS, _OUTPUTS + slot), T.SimdVF():
                words = S.pset(32)
                inverse = inverse_rms(S.vld(self.squares[0], "BRC_B32"), per_channel, rms_eps)
                for i in hardware_loop(T.ceildiv(width, LANES)):
                    values = S.vmul(S.vmul(self._summed(tile, i), inverse), tiles.gain(tile, i))
                    store_floats(self.out, (slot, i * LANES), values, words)
            self._write(slot, token, tile, width)

    @inline
    def _sum(self, token: Scalar, tile: Scalar, width: Scalar) -> None:
        self.tiles.fetch(token, tile, width)
        stage = self.tiles.stage
        with on_pipe("V", INPUTS + stage), T.SimdVF():
            self._mix(stage, self.sums, tile % self.tiles.resident, width)

    def _summed(self, tile: Scalar, step: Scalar, mask: Vector = None) -> Vector:
        return load_floats(self.sums, (tile % self.tiles.resident, step * LANES), mask)

    @inline
    def _mix(self, stage: Scalar, target: Buffer, slot: Scalar, width: Scalar) -> None:
        tiles, words = self.tiles, S.pset(32)
        weights, total = S.alloc_local((len(tiles.each),), "float32"), S.alloc_var("float32")
        for stream in tiles.each:
            weights[stream] = tiles.weight(stage, stream)
        for i in hardware_loop(T.ceildiv(width, LANES)):
            total = S.vmul(tiles.values(stage, 0, i), weights[0])
            for stream in tiles.each[1:]:
                S.vmula(total, tiles.values(stage, stream, i), weights[stream])
            store_floats(target, (slot, i * LANES), total, words)

    @inline
    def _add_squares(self, tile: Scalar, width: Scalar) -> None:
        squares = S.alloc_var("float32")
        squares = carried(self.squares[0], tile)
        for i in hardware_loop(T.ceildiv(width, LANES)):
            inside = S.update_mask(width - i * LANES)
            values = self._summed(tile, i, inside)
            S.vmula(squares, values, values)
        S.vsts(self.squares[0], S.vcadd(squares), dist="ONEPT_B32")

    @inline
    def _write(self, slot: Scalar, token: Scalar, tile: Scalar, width: Scalar) -> None:
        with on_pipe("MTE3", _OUTPUTS + slot):
            write(self.out[slot, :width], self.x[token, self.tiles.columns(tile, width)])


@functools.cache
def mix_program(streams: int, dtype: str, cores: int) -> Program:
    tokens, channels = T.dynamic("tokens, channels")

    @T.prim_func
    def mhc_mix(
        x: T.Tensor((tokens, channels), dtype),
        residual: T.Tensor((tokens, streams, channels), dtype),
        mix: T.Tensor((tokens, streams), "float32"),
        gains: flat_parameter("gains"),
        per_channel: T.float32,
        rms_eps: T.float32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            mixer = _Mixer(Tiles(Form(streams, dtype=dtype), residual, mix, gains), x)
            for turn in T.serial(share(tokens, core, cores)):
                token = materialize(turn * cores + core)
                if gains.shape[0] > 0:
                    mixer.normed(turn, token, per_channel, rms_eps)
                else:
                    mixer.plain(turn, token)

    return mhc_mix
