"""mHC pre in plain PyTorch, which is also its CPU back end.

It works in FP64. In FP32, the order of a matmul's sums would show a token's batch in its results,
and `torch.set_float32_matmul_precision` could lower the projection to BF16.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc.post.reference import mhc_post
from cann_ops_tilelang.mhc.pre.contract import gate_rows

ROWS, COLUMNS = -1, -2  # the axes of `comb` along which each of them is summed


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
    streams = residual.double()
    flat = streams.flatten(-2)
    inverse = inverse_rms(flat, rms_eps)
    stats.copy_(torch.cat([flat @ weight.double().T * inverse, inverse], -1))

    logits = logits_of(stats, scale, bias, residual.shape[-2])
    new_pre.copy_(logits[0].sigmoid() + eps)
    if len(logits) > 1:
        new_post.copy_(post_scale * logits[1].sigmoid() + post_eps)
    if len(logits) > 2:
        comb = logits[2].reshape(new_comb.shape).softmax(ROWS) + eps
        for axis in sinkhorn_axes(iterations):
            comb = comb / (comb.sum(axis, keepdim=True) + eps)
        new_comb.copy_(comb)

    new_x.copy_(((new_pre if pre is None else pre)[..., None] * streams).sum(-2))
    if norm_weight is not None:
        rounded = new_x.double()
        new_x.copy_(rounded * inverse_rms(rounded, rms_eps) * norm_weight)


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


def inverse_rms(rows: Tensor, rms_eps: float) -> Tensor:
    return (rows.square().mean(-1, keepdim=True) + rms_eps).rsqrt()


def logits_of(stats: Tensor, scale: Tensor, bias: Tensor, streams: int) -> list[Tensor]:
    """Those of each gate that there is."""
    sizes = gate_rows(streams)[: len(scale)]
    parts = zip(stats[..., :-1].double().split(sizes, -1), scale, bias.split(sizes), strict=True)
    return [projection * factor + offset for projection, factor, offset in parts]


def sinkhorn_axes(iterations: int) -> list[int]:
    """The softmax has taken the place of the first division by rows."""
    return [COLUMNS] + [ROWS, COLUMNS] * (iterations - 1)
