"""Launches the Ascend kernels of `mhc_pre` and `mhc_post_pre`."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import Chip, chip_of
from cann_ops_tilelang._ascend.dialect import LANES
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._sizes import ceil_div, chunks
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.mhc.post.ascend.launcher import mhc_post

from . import programs
from .plan import FRACTAL, Form, chunk_tokens, split_depth


def mhc_pre(
    new_x: Tensor,
    new_post: Tensor,
    new_comb: Tensor,
    new_pre: Tensor,
    stats: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    pre: Tensor | None,
    iterations: int,
    eps: float,
    rms_eps: float,
    post_scale: float,
    post_eps: float,
) -> None:
    chip, form = chip_of(residual.device), Form.of(residual, scale)
    kernels, parts = chip.load(programs.forward, form), Parts(chip, weight, residual)
    streams, channels = residual.shape[-2:]
    tokens, depth = new_pre.numel() // streams, streams * channels
    if not tokens:
        return
    residual = as_aligned(residual).view(tokens, streams, channels)
    mix = (new_pre if pre is None else as_aligned(pre)).view(tokens, streams)
    gains = stats.new_empty(0) if norm_weight is None else as_aligned(norm_weight.float())
    scale, bias = as_aligned(scale), as_aligned(bias)
    weight_parts, splits = parts.of_weight(weight), ceil_div(depth, split_depth(form.rows))

    for first, count in chunks(tokens, chunk_tokens(form, tokens, channels, chip.l2_bytes)):
        chunk = slice(first, first + count)
        shape = splits, ceil_div(count, LANES), form.rows + FRACTAL, LANES
        partials = chip.empty(shape, torch.float32)
        kernels.project(
            partials=partials.flatten(0, 1),
            streams=parts.of_streams(residual[chunk]),
            weight=weight_parts,
        )
        kernels.gates(
            stats=flat(stats, tokens, chunk),
            pre=flat(new_pre, tokens, chunk),
            post=flat(new_post, tokens, chunk),
            comb=flat(new_comb, tokens, chunk),
            partials=partials,
            scale=scale,
            bias=bias,
            tokens=count,
            steps=2 * iterations - 1,
            per_value=1 / depth,
            eps=eps,
            rms_eps=rms_eps,
            post_scale=post_scale,
            post_eps=post_eps,
        )
        kernels.mix(
            x=new_x.view(tokens, channels)[chunk],
            residual=residual[chunk],
            mix=mix[chunk],
            gains=gains,
            per_channel=1 / channels,
            rms_eps=rms_eps,
        )


def mhc_post_pre(
    new_residual: Tensor,
    new_x: Tensor,
    new_post: Tensor,
    new_comb: Tensor,
    new_pre: Tensor,
    stats: Tensor,
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    pre: Tensor | None,
    iterations: int,
    eps: float,
    rms_eps: float,
    post_scale: float,
    post_eps: float,
) -> None:
    mhc_post(new_residual, x, residual, post, comb)
    outputs = new_x, new_post, new_comb, new_pre, stats
    settings = iterations, eps, rms_eps, post_scale, post_eps
    mhc_pre(*outputs, new_residual, weight, scale, bias, norm_weight, pre, *settings)


class Parts:
    """Makes the cube's operands: BF16 [parts, rows, nC], which add up to a matrix."""

    def __init__(self, chip: Chip, weight: Tensor, residual: Tensor) -> None:
        self._chip = chip
        self._for_weight = chip.load(programs.split, dtype_name(weight))
        if residual.dtype is not torch.bfloat16:
            self._for_streams = chip.load(programs.split, dtype_name(residual))

    def of_weight(self, weight: Tensor) -> Tensor:
        return self._split(self._for_weight, as_aligned(weight))

    def of_streams(self, residual: Tensor) -> Tensor:
        if residual.dtype is torch.bfloat16:
            return residual.flatten(1)[None]
        return self._split(self._for_streams, residual.flatten(1))

    def _split(self, kernels: Kernels, matrix: Tensor) -> Tensor:
        parts = self._chip.empty((2, *matrix.shape), torch.bfloat16)
        kernels.split(parts=parts, matrix=matrix)
        return parts


def flat(tensor: Tensor, tokens: int, chunk: slice) -> Tensor:
    """The chunk's share of a contiguous tensor, as a `lanes.flat_parameter`."""
    return tensor.view(tokens, tensor.numel() // tokens)[chunk].view(-1)
