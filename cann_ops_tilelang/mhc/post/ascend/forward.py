"""The forward pass. For each token, new stream `o` and channel `c`:

    out[o, c] = post[o] * x[c] + sum over i of comb[i, o] * residual[i, c]

A work item is one tile of one token, and the items are dealt out to the vector cores in turn. UB
holds two stages of inputs and of outputs, so a core's three pipes work on consecutive items:

    x, residual, post, comb   GM -MTE2-> UB          item n + 1
    out                       UB -V-> UB             item n
    out                       UB -MTE3-> GM          item n - 1
"""

import functools

import tilelang.ascend.language as T

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    Buffer,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.post.form import Form

from . import tiles
from .tiles import STAGES

_INPUTS, _OUTPUTS = 0, STAGES  # the first of a mutex for each stage


@functools.cache
def forward_program(form: Form, cores: int) -> Program:
    streams, mixes, x_dtype, streams_dtype = form
    tokens, channels = T.dynamic("tokens"), T.dynamic("channels")

    @T.prim_func
    def mhc_post(
        out: T.Tensor((tokens, streams, channels), streams_dtype),
        x: T.Tensor((tokens, channels), x_dtype),
        post: T.Tensor((tokens, streams), "float32"),
        residual: T.Tensor((tokens, streams, channels), streams_dtype),
        comb: T.Tensor((tokens, streams**2), "float32"),
    ) -> None:
        _forward(form, cores, out, x, post, residual, comb)

    @T.prim_func
    def mhc_post_identity(
        out: T.Tensor((tokens, streams, channels), streams_dtype),
        x: T.Tensor((tokens, channels), x_dtype),
        post: T.Tensor((tokens, streams), "float32"),
        residual: T.Tensor((tokens, streams, channels), streams_dtype),
    ) -> None:
        _forward(form, cores, out, x, post, residual)

    return mhc_post if mixes else mhc_post_identity


@T.macro
def _forward(
    form: Form,
    cores: int,
    out: Buffer,
    x: Buffer,
    post: Buffer,
    residual: Buffer,
    comb: Buffer = None,
) -> None:
    (tokens, channels), streams = x.shape, form.streams
    schedule_by_hand()
    with T.Kernel(cores) as core:
        x_ub, residual_ub = tiles.alloc_x(form), tiles.alloc_streams(form)
        out_ub = tiles.alloc_streams(form)
        sources, targets = tiles.rows_of(x_ub, residual_ub), tiles.rows_of(out_ub)
        weights = tiles.alloc_weights(streams)
        tiling = tiles.Tiling(form, channels)

        for turn in T.serial(share(tokens * tiling.count, core, cores)):
            work_item, stage = turn * cores + core, turn % STAGES
            token = materialize(T.truncdiv(work_item, tiling.count))
            first, width = tiling.span(work_item - token * tiling.count)
            columns = slice(first, first + width)

            with on_pipe("MTE2", _INPUTS + stage):
                T.copy(post[token, :], tiles.post_in(weights, stage, streams))
                if comb is not None:
                    T.copy(comb[token, :], tiles.comb_in(weights, stage, streams))
                T.copy(x[token, columns], x_ub[stage, 0, :width])
                T.copy(residual[token, :, columns], residual_ub[stage, :, :width])

            with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage), T.SimdVF():
                if comb is None:
                    tiles.add_to_streams(targets, sources, weights, stage, width)
                else:
                    index_of = functools.partial(tiles.weight_index, streams)
                    tiles.mix(targets, sources, weights, index_of, stage, width)

            with on_pipe("MTE3", _OUTPUTS + stage):
                T.copy(out_ub[stage, :, :width], out[token, :, columns], l2_cache_ctrl=KEEP_IN_L2)
