"""The forward pass: tiles of all tokens are dealt out to the vector cores."""

import functools

import tilelang.ascend.language as T

from cann_ops_tilelang._ascend.chip import Program
from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    Buffer,
    on_pipe,
    pinned,
    schedule_by_hand,
    share,
)

from . import tiles
from .tiles import STAGES

_INPUTS, _OUTPUTS = 0, STAGES  # mutexes, one a stage


@functools.cache
def forward_program(streams: int, mixes: bool, cores: int) -> Program:
    tokens, channels = T.dynamic("tokens"), T.dynamic("channels")

    @T.prim_func
    def mhc_post(
        out: T.Tensor((tokens, streams, channels), "bfloat16"),
        x: T.Tensor((tokens, channels), "bfloat16"),
        post: T.Tensor((tokens, streams), "float32"),
        residual: T.Tensor((tokens, streams, channels), "bfloat16"),
        comb: T.Tensor((tokens, streams**2), "float32"),
    ) -> None:
        _forward(streams, cores, out, x, post, residual, comb)

    @T.prim_func
    def mhc_post_identity(
        out: T.Tensor((tokens, streams, channels), "bfloat16"),
        x: T.Tensor((tokens, channels), "bfloat16"),
        post: T.Tensor((tokens, streams), "float32"),
        residual: T.Tensor((tokens, streams, channels), "bfloat16"),
    ) -> None:
        _forward(streams, cores, out, x, post, residual)

    return mhc_post if mixes else mhc_post_identity


@T.macro
def _forward(
    streams: int,
    cores: int,
    out: Buffer,
    x: Buffer,
    post: Buffer,
    residual: Buffer,
    comb: Buffer = None,
) -> None:
    tokens, channels = x.shape
    schedule_by_hand()
    with T.Kernel(cores) as core:
        sources, out_ub = tiles.alloc_rows(1 + streams), tiles.alloc_rows(streams)
        weights = tiles.alloc_weights(streams)
        tiling = tiles.Tiling(channels)

        for turn in T.serial(share(tokens * tiling.count, core, cores)):
            item, stage = turn * cores + core, turn % STAGES
            token = pinned(T.truncdiv(item, tiling.count))
            first, width = tiling.span(item - token * tiling.count)
            part = slice(first, first + width)

            with on_pipe("MTE2", _INPUTS + stage):
                T.copy(post[token, :], tiles.post_part(weights, stage, streams))
                if comb is not None:
                    T.copy(comb[token, :], tiles.comb_part(weights, stage, streams))
                T.copy(x[token, part], sources[stage, 0, :width])
                T.copy(residual[token, :, part], sources[stage, 1:, :width])

            with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage), T.SimdVF():
                if comb is None:
                    tiles.add_to_streams(out_ub, sources, weights, stage, width)
                else:
                    slot = functools.partial(tiles.weight_slot, streams)
                    tiles.mix(out_ub, sources, weights, slot, stage, width)

            with on_pipe("MTE3", _OUTPUTS + stage):
                T.copy(out_ub[stage, :, :width], out[token, :, part], l2_cache_ctrl=KEEP_IN_L2)
