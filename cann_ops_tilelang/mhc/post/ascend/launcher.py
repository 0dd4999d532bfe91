"""Launches the Ascend kernels of `mhc_post`, one for each pass."""

from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.mhc.post.ascend import programs
from cann_ops_tilelang.mhc.post.form import Form


def mhc_post(out: Tensor, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> None:
    kernels = chip_of(x.device).load(programs.forward, Form.of(x, out, comb))
    if not out.numel():
        return
    streams, channels = out.shape[-2:]
    out, x = _by_token(out, streams, channels), _by_token(x, channels)
    post, residual = _by_token(post, streams), _by_token(residual, streams, channels)
    if comb is None:
        kernels.identity_forward(out=out, x=x, post=post, residual=residual)
    else:
        kernels.forward(
            out=out, x=x, post=post, residual=residual, comb=_by_token(comb, streams**2)
        )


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
    kernels = chip_of(x.device).load(programs.backward, Form.of(x, grad_out, comb))
    if not grad_out.numel():
        grad_post.zero_()
        grad_comb.zero_()
        return
    streams, channels = grad_out.shape[-2:]
    grad_out = _by_token(grad_out, streams, channels)
    x, grad_x = _by_token(x, channels), _by_token(grad_x, channels)
    post, grad_post = _by_token(post, streams), _by_token(grad_post, streams)
    if residual is None or comb is None:
        kernels.identity_backward(
            grad_out=grad_out, x=x, grad_x=grad_x, post=post, grad_post=grad_post
        )
        return
    kernels.backward(
        grad_out=grad_out,
        x=x,
        grad_x=grad_x,
        post=post,
        grad_post=grad_post,
        residual=_by_token(residual, streams, channels),
        grad_residual=_by_token(grad_residual, streams, channels),
        comb=_by_token(comb, streams**2),
        grad_comb=_by_token(grad_comb, streams**2),
    )


def _by_token(tensor: Tensor, *token_shape: int) -> Tensor:
    """The tensor, contiguous, with its leading dimensions flattened into one of tokens."""
    return as_aligned(tensor).view(-1, *token_shape)
