"""Launches the CUDA kernels of `mhc_post`, one for each pass."""

from torch import Tensor

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._torch.layouts import by_token
from cann_ops_tilelang.mhc.post.cuda import programs
from cann_ops_tilelang.mhc.post.cuda.plan import threads_for
from cann_ops_tilelang.mhc.post.form import Form


def mhc_post(out: Tensor, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> None:
    kernels = gpu_of(x).load(programs.forward, Form.of(x, out, comb), x.shape[-1] % VECTOR == 0)
    if not out.numel():
        return
    leading = x.dim() - 1
    kernels.forward(
        x=by_token(x, leading),
        residual=by_token(residual, leading),
        post=by_token(post, leading),
        comb=by_token(comb, leading),
        out=by_token(out, leading),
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
    form, channels = Form.of(x, grad_out, comb), x.shape[-1]
    aligned, threads = channels % VECTOR == 0, threads_for(form, channels)
    kernels = gpu_of(x).load(programs.backward, form, aligned, threads)
    if not grad_out.numel():
        grad_post.zero_()
        grad_comb.zero_()
        return
    leading = x.dim() - 1
    kernels.backward(
        x=by_token(x, leading),
        post=by_token(post, leading),
        residual=by_token(residual, leading),
        comb=by_token(comb, leading),
        grad_out=by_token(grad_out, leading),
        grad_x=by_token(grad_x, leading),
        grad_post=by_token(grad_post, leading),
        grad_residual=by_token(grad_residual, leading) if form.mixes else None,
        grad_comb=by_token(grad_comb, leading) if form.mixes else None,
    )
