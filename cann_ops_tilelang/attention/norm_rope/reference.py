"""`norm_rope` in plain PyTorch, which is also its CPU back end."""

import torch
from torch import Tensor


def norm_rope(
    out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, inverse: bool
) -> None:
    rows = x.float().contiguous()
    if eps is not None:
        rows = rows * _inverse_rms(rows, eps)
    out.copy_(_rotated(rows, cos, sin, inverse))


def norm_rope_in_place(
    x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, inverse: bool
) -> None:
    norm_rope(x, x, cos, sin, eps, inverse)


def norm_rope_backward(
    grad_x: Tensor, grad_out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, eps: float, inverse: bool
) -> None:
    rows = x.float().contiguous()
    scale = _inverse_rms(rows, eps)
    normed, grad = rows * scale, _rotated(grad_out.float().contiguous(), cos, sin, not inverse)
    grad_x.copy_(scale * (grad - normed * (grad * normed).mean(2, keepdim=True)))


def _inverse_rms(rows: Tensor, eps: float) -> Tensor:
    return (rows.square().mean(2, keepdim=True) + eps).rsqrt()


def _rotated(rows: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    start = rows.shape[2] - cos.shape[1]
    cos, sin = cos[:, None, ::2].float(), sin[:, None, ::2].float() * (-1 if inverse else 1)
    even, odd = rows[..., start::2], rows[..., start + 1 :: 2]
    pairs = torch.stack((even * cos - odd * sin, odd * cos + even * sin), 3)
    return torch.cat((rows[..., :start], pairs.flatten(2)), 2)
