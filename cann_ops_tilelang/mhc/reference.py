"""mHC post in plain PyTorch, which is also its CPU back end.

There is no matmul here: `torch.set_float32_matmul_precision` would let one drop to BF16.
"""

import torch
from torch import Tensor


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    out = post[..., None] * x[..., None, :]
    if comb is None:
        out += residual
    else:
        for weights, stream in zip(comb.unbind(-2), residual.unbind(-2), strict=True):
            out.addcmul_(weights[..., None], stream[..., None, :])
    return out.bfloat16()


def _mhc_post_backward(
    grad_out: Tensor, x: Tensor, post: Tensor, residual: Tensor | None, comb: Tensor | None
) -> list[Tensor]:
    grad_out = grad_out.float()

    def gradients(row: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        grad_row = (weights[..., None] * grad_out).sum(-2)
        return grad_row.bfloat16(), (row[..., None, :] * grad_out).sum(-1)

    if residual is None or comb is None:
        return [*gradients(x, post)]
    grad_streams, grad_weights = zip(
        *map(gradients, residual.unbind(-2), comb.unbind(-2)), strict=True
    )
    return [*gradients(x, post), torch.stack(grad_streams, -2), torch.stack(grad_weights, -2)]
