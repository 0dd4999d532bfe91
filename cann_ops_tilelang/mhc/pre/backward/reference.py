"""mHC pre's backward pass in plain PyTorch, in FP64 like the forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.mhc.pre.reference import ROWS, inverse_rms, logits_of, sinkhorn_axes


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
    streams = residual.double()
    total = torch.zeros_like(streams) if grad_streams is None else grad_streams.double()
    grad_gate = torch.zeros_like(new_pre) if grad_new_pre is None else grad_new_pre.double()

    if grad_x is not None:
        mix, grad_sum = (new_pre if pre is None else pre)[..., None], grad_x.double()
        if norm_weight is not None:
            summed = (mix * streams).sum(-2)
            inverse = inverse_rms(summed, rms_eps)
            normed = summed * inverse
            _fill(grad_norm_weight, _sum_over_tokens(grad_sum * normed))
            grad_sum = grad_sum * norm_weight
            grad_sum = inverse * (grad_sum - normed * (grad_sum * normed).mean(-1, keepdim=True))
        total = total + mix * grad_sum[..., None, :]
        grad_mix = (streams * grad_sum[..., None, :]).sum(-1)
        if pre is None:
            grad_gate = grad_gate + grad_mix
        else:
            _fill(grad_pre, grad_mix)

    logits = logits_of(stats, scale, bias, residual.shape[-2])
    by_gate = [torch.zeros_like(each) for each in logits]
    by_gate[0] = grad_gate * _sigmoid_slope(logits[0])
    if grad_post is not None:
        by_gate[1] = grad_post * _sigmoid_slope(logits[1]) * post_scale
    if grad_comb is not None:
        square = logits[2].reshape(grad_comb.shape)
        by_gate[2] = _sinkhorn_backward(square, grad_comb.double(), iterations, eps).flatten(-2)

    projection, inverse = stats[..., :-1].double(), stats[..., -1:].double()
    grad_logits, sizes = torch.cat(by_gate, -1), [each.shape[-1] for each in by_gate]
    by_row = _sum_over_tokens(grad_logits * projection)
    _fill(grad_scale, torch.stack([each.sum() for each in by_row.split(sizes)]))
    _fill(grad_bias, _sum_over_tokens(grad_logits))

    flat = streams.flatten(-2)
    grad_product = torch.cat([g * a for g, a in zip(by_gate, scale, strict=True)], -1) * inverse
    if grad_weight.numel():
        grad_weight.copy_(_by_token(grad_product).T @ _by_token(flat))
    if grad_residual.numel():
        through_rms = (grad_product * projection).sum(-1, keepdim=True) * inverse / flat.shape[-1]
        grad_flat = grad_product @ weight.double() - through_rms * flat
        grad_residual.copy_(total + grad_flat.reshape(total.shape))


def _sinkhorn_backward(logits: Tensor, grad: Tensor, iterations: int, eps: float) -> Tensor:
    """The rounds have not converged, so each division is differentiated by itself."""
    softmax = logits.softmax(ROWS)
    comb, steps = softmax + eps, []
    for axis in sinkhorn_axes(iterations):
        divisor = comb.sum(axis, keepdim=True) + eps
        comb = comb / divisor
        steps.append((axis, comb, divisor))
    for axis, comb, divisor in reversed(steps):
        grad = (grad - (grad * comb).sum(axis, keepdim=True)) / divisor
    return softmax * (grad - (grad * softmax).sum(ROWS, keepdim=True))


def _sigmoid_slope(logits: Tensor) -> Tensor:
    return logits.sigmoid() * (-logits).sigmoid()


def _sum_over_tokens(rows: Tensor) -> Tensor:
    return _by_token(rows).sum(0)


def _by_token(rows: Tensor) -> Tensor:
    return rows.reshape(-1, rows.shape[-1])


def _fill(gradient: Tensor, values: Tensor) -> None:
    """A gradient that is not wanted is empty."""
    if gradient.numel():
        gradient.copy_(values)
