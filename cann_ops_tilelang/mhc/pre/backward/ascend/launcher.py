"""Launches the Ascend kernels of `mhc_pre`'s backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import Chip, chip_of
from cann_ops_tilelang._ascend.dialect import LANES
from cann_ops_tilelang._sizes import ceil_div, chunks
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.mhc.pre.ascend.launcher import Parts, flat
from cann_ops_tilelang.mhc.pre.ascend.plan import GROUP, Form, chunk_tokens

from . import programs
from .dots import dot_count
from .gates import MIX


def mhc_pre_backward(
    grad_residual: Tensor,
    grad_weight: Tensor,
    grad_scale: Tensor,
    grad_bias: Tensor,
    grad_norm_weight: Tensor,
    grad_pre: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    pre: Tensor | None,
    new_pre: Tensor,
    stats: Tensor,
    grad_streams: Tensor | None,
    grad_x: Tensor | None,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    grad_new_pre: Tensor | None,
    _wanted: Sequence[bool],
    iterations: int,
    eps: float,
    rms_eps: float,
    post_scale: float,
) -> None:
    """A gradient that is not wanted is empty."""
    chip, form = chip_of(residual.device), Form.of(residual, scale)
    kernels = chip.load(programs.backward, form, grad_streams is not None)
    parts = Parts(chip, weight, residual)
    streams, channels = residual.shape[-2:]
    tokens = new_pre.numel() // streams
    if not tokens:
        for gradient in grad_weight, grad_scale, grad_bias, grad_norm_weight:
            gradient.zero_()
        return

    residual = as_aligned(residual).view(tokens, streams, channels)
    added = residual if grad_streams is None else as_aligned(grad_streams).view_as(residual)
    grad_x = residual.new_zeros(tokens, channels) if grad_x is None else as_aligned(grad_x)
    grad_x, scale, bias = grad_x.view(tokens, channels), as_aligned(scale), as_aligned(bias)
    gains = stats.new_ones(channels) if norm_weight is None else as_aligned(norm_weight.float())
    mix = as_aligned(new_pre if pre is None else pre).view(tokens, streams)
    stats, grad_new_pre, grad_post, grad_comb = (
        mix.new_empty(0) if each is None else as_aligned(each)
        for each in (stats, grad_new_pre, grad_post, grad_comb)
    )
    needs_streams = grad_residual.numel() or grad_norm_weight.numel()
    weight_parts = parts.of_weight(weight) if needs_streams else None
    weight_sums = _in_fp32(chip, grad_weight)
    bias_parts = chip.empty((ceil_div(tokens, LANES), form.rows), torch.float32)
    scale_parts = chip.empty((ceil_div(tokens, LANES), form.gates), torch.float32)
    gain_parts = chip.empty((ceil_div(tokens, GROUP), 2, channels), torch.float32)

    for first, count in chunks(tokens, chunk_tokens(form, tokens, channels, chip.l2_bytes)):
        chunk = slice(first, first + count)
        tiles, groups = (slice(first // n, ceil_div(first + count, n)) for n in (LANES, GROUP))
        dots = chip.empty((count, dot_count(streams)), torch.float32)
        grad_product = chip.empty((2, form.rows, count), torch.bfloat16)
        factors = chip.empty((MIX + streams, count), torch.float32)
        kernels.dots(
            dots=dots, residual=residual[chunk], grad_x=grad_x[chunk], mix=mix[chunk], gains=gains
        )
        kernels.gates(
            grad_product=grad_product,
            factors=factors,
            bias_parts=bias_parts[tiles],
            scale_parts=scale_parts[tiles],
            grad_pre=flat(grad_pre, tokens, chunk),
            stats=flat(stats, tokens, chunk),
            mix=flat(mix, tokens, chunk),
            dots=dots.view(-1),
            grad_new_pre=flat(grad_new_pre, tokens, chunk),
            grad_post=flat(grad_post, tokens, chunk),
            grad_comb=flat(grad_comb, tokens, chunk),
            scale=scale,
            bias=bias,
            has_norm=int(norm_weight is not None),
            mixes_by_new_pre=int(pre is None),
            steps=2 * iterations - 1,
            per_channel=1 / channels,
            per_value=1 / (streams * channels),
            eps=eps,
            rms_eps=rms_eps,
            post_scale=post_scale,
        )
        if needs_streams:
            if grad_residual.numel():
                out = grad_residual.view_as(residual)[chunk]
            else:
                out = torch.empty_like(residual[chunk])
            kernels.grad_streams(
                grad_residual=out.flatten(0, 1),
                gain_parts=gain_parts[groups].flatten(0, 1),
                residual=residual[chunk].flatten(0, 1),
                grad_streams=added[chunk].flatten(0, 1),
                grad_x=grad_x[chunk],
                gains=gains,
                factors=factors,
                grad_product=grad_product,
                weight=weight_parts,
            )
        if grad_weight.numel():
            kernels.grad_weight(
                grad_weight=weight_sums,
                grad_product=grad_product,
                streams=parts.of_streams(residual[chunk]),
                adds=int(first > 0),
            )

    gain_sums = _in_fp32(chip, grad_norm_weight)
    for total, terms in (grad_bias, bias_parts), (grad_scale, scale_parts), (gain_sums, gain_parts):
        if total.numel():
            kernels.sums(total=total, parts=terms.flatten(0, -2))
    for gradient, sums in (grad_weight, weight_sums), (grad_norm_weight, gain_sums):
        if sums is not gradient:
            gradient.copy_(sums)


def _in_fp32(chip: Chip, gradient: Tensor) -> Tensor:
    """Where a parameter's gradient is summed."""
    is_fp32 = gradient.dtype is torch.float32
    return gradient if is_fp32 else chip.empty(gradient.shape, torch.float32)
