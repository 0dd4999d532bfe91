"""The backward pass. For each token, with `i` an old stream, `o` a new one and `c` a channel:

    grad_x[c]           = sum over o of post[o] * grad_out[o, c]
    grad_residual[i, c] = sum over o of comb[i, o] * grad_out[o, c]
    grad_post[o]        = sum over c of x[c] * grad_out[o, c]
    grad_comb[i, o]     = sum over c of residual[i, c] * grad_out[o, c]

A token stays on one vector core, which sums over its tiles in order. UB holds two stages of each
buffer, so the core's three pipes work on consecutive tiles:

    grad_out, x, residual, post, comb   GM -MTE2-> UB          tile n + 1
    all four gradients                  UB -V-> UB             tile n
    grad_x, grad_residual               UB -MTE3-> GM          tile n - 1
    grad_post, grad_comb                UB -MTE3-> GM          after a token's last tile
"""

import functools

import tilelang.ascend.language as T

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    Buffer,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.post.form import Form

from . import tiles
from .tiles import STAGES

_INPUTS, _OUTPUTS, _TOTALS = 0, STAGES, 2 * STAGES  # the first of a mutex for each stage


@functools.cache
def backward_program(form: Form, cores: int) -> Program:
    streams, mixes, x_dtype, streams_dtype = form
    tokens, channels = T.dynamic("tokens"), T.dynamic("channels")

    @T.prim_func
    def mhc_post_backward(
        grad_out: T.Tensor((tokens, streams, channels), streams_dtype),
        x: T.Tensor((tokens, channels), x_dtype),
        grad_x: T.Tensor((tokens, channels), x_dtype),
        post: T.Tensor((tokens, streams), "float32"),
        grad_post: T.Tensor((tokens, streams), "float32"),
        residual: T.Tensor((tokens, streams, channels), streams_dtype),
        grad_residual: T.Tensor((tokens, streams, channels), streams_dtype),
        comb: T.Tensor((tokens, streams**2), "float32"),
        grad_comb: T.Tensor((tokens, streams**2), "float32"),
    ) -> None:
        _backward(
            form,
            cores,
            grad_out,
            x,
            grad_x,
            post,
            grad_post,
            residual,
            grad_residual,
            comb,
            grad_comb,
        )

    @T.prim_func
    def mhc_post_identity_backward(
        grad_out: T.Tensor((tokens, streams, channels), streams_dtype),
        x: T.Tensor((tokens, channels), x_dtype),
        grad_x: T.Tensor((tokens, channels), x_dtype),
        post: T.Tensor((tokens, streams), "float32"),
        grad_post: T.Tensor((tokens, streams), "float32"),
    ) -> None:
        _backward(form, cores, grad_out, x, grad_x, post, grad_post)

    return mhc_post_backward if mixes else mhc_post_identity_backward


@T.macro
def _backward(
    form: Form,
    cores: int,
    grad_out: Buffer,
    x: Buffer,
    grad_x: Buffer,
    post: Buffer,
    grad_post: Buffer,
    residual: Buffer = None,
    grad_residual: Buffer = None,
    comb: Buffer = None,
    grad_comb: Buffer = None,
) -> None:
    (tokens, channels), streams = x.shape, form.streams
    schedule_by_hand()
    with T.Kernel(cores) as core:
        grad_out_ub = tiles.alloc_streams(form)
        x_ub, grad_x_ub = tiles.alloc_x(form), tiles.alloc_x(form)
        residual_ub, grad_residual_ub = _staging(form, residual), _staging(form, grad_residual)
        grads, sources = tiles.rows_of(grad_out_ub), tiles.rows_of(x_ub, residual_ub)
        grad_sources = tiles.rows_of(grad_x_ub, grad_residual_ub)
        weights, totals = tiles.alloc_weights(streams), tiles.alloc_weights(streams)
        tiling = tiles.Tiling(form, channels)

        for turn in T.serial(share(tokens, core, cores)):
            token, totals_stage = turn * cores + core, turn % STAGES
            for tile in T.serial(tiling.count):
                stage = (turn * tiling.count + tile) % STAGES
                first, width = tiling.span(tile)
                columns = slice(first, first + width)

                with on_pipe("MTE2", _INPUTS + stage):
                    T.copy(post[token, :], tiles.post_in(weights, stage, streams))
                    T.copy(grad_out[token, :, columns], grad_out_ub[stage, :, :width])
                    T.copy(x[token, columns], x_ub[stage, 0, :width])
                    if comb is not None:
                        T.copy(comb[token, :], tiles.comb_in(weights, stage, streams))
                        T.copy(residual[token, :, columns], residual_ub[stage, :, :width])

                mutexes = _INPUTS + stage, _OUTPUTS + stage, _TOTALS + totals_stage
                with on_pipe("V", *mutexes), T.SimdVF():
                    tiles.mix(grad_sources, grads, weights, _transposed(streams), stage, width)
                    tiles.add_dot_products(totals, totals_stage, sources, grads, stage, tile, width)

                with on_pipe("MTE3", _OUTPUTS + stage):
                    _write(grad_x_ub[stage, 0, :width], grad_x[token, columns])
                    if comb is not None:
                        _write(grad_residual_ub[stage, :, :width], grad_residual[token, :, columns])

            with on_pipe("MTE3", _TOTALS + totals_stage):
                _write(tiles.post_in(totals, totals_stage, streams), grad_post[token, :])
                if comb is not None:
                    _write(tiles.comb_in(totals, totals_stage, streams), grad_comb[token, :])


def _staging(form: Form, streams: Buffer) -> Buffer:
    """The identity neither reads the streams nor writes their gradient."""
    return None if streams is None else tiles.alloc_streams(form)


def _transposed(streams: int) -> tiles.WeightIndex:
    """The gradients flow from the new streams to the sources, through the same weights."""
    return lambda out, source: tiles.weight_index(streams, source, out)


_write = functools.partial(T.copy, l2_cache_ctrl=KEEP_IN_L2)
