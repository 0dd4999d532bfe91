"""mHC post in plain PyTorch, which is also its CPU back end.

There is no matmul here: `torch.set_float32_matmul_precision` would let one drop to BF16.
"""

from torch import Tensor


def mhc_post(out: Tensor, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> None:
    total = post[..., None] * x[..., None, :]
    if comb is None:
        total += residual
    else:
        for weights, stream in zip(comb.unbind(-2), residual.unbind(-2), strict=True):
            total.addcmul_(weights[..., None], stream[..., None, :])
    out.copy_(total)


def mhc_post_backward(
    grad_x: Tensor,
    grad_post: Tensor,
    grad_residual: Tensor,
    grad_comb: Tensor,
    grad_out: Tensor,
    x: Tensor,
    post: Tensor,
    residual: Tensor | None,
    comb: Tensor | None,
) -> None:
    # PyTorch's order of summation follows the layout. Contiguous copies make it always the same.
    grad_out = grad_out.float().contiguous()
    sources = [(x, post, grad_x, grad_post)]
    if residual is not None and comb is not None:
        by_stream = (each.unbind(-2) for each in (residual, comb, grad_residual, grad_comb))
        sources += zip(*by_stream, strict=True)
    for row, weights, grad_row, grad_weights in sources:
        grad_row.copy_((weights.contiguous()[..., None] * grad_out).sum(-2))
        grad_weights.copy_((row.contiguous()[..., None, :] * grad_out).sum(-1))
