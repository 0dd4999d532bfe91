"""One launch for each pass."""

from torch import Tensor

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.mhc.cuda import programs
from cann_ops_tilelang.mhc.cuda.plan import threads_for
from cann_ops_tilelang.mhc.form import Form


def mhc_post(out: Tensor, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> None:
    kernels = gpu_of(x).load(programs.forward, Form.of(x, out, comb), x.shape[-1] % VECTOR == 0)
    if out.numel():
        kernels.forward(*_by_token(x, residual, post, comb, out))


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
    settings = form, channels % VECTOR == 0, threads_for(form, channels)
    kernels = gpu_of(x).load(programs.backward, *settings)
    if not grad_out.numel():
        grad_post.zero_()
        grad_comb.zero_()
        return
    of_mixing = (grad_residual, grad_comb) if form.mixes else (None, None)
    kernels.backward(*_by_token(x, post, residual, comb, grad_out, grad_x, grad_post, *of_mixing))


def _by_token(x: Tensor, *others: Tensor | None) -> list[Tensor | None]:
    """Dense, and with one dimension in place of the leading ones of `x`."""
    tensors = [None if each is None else as_aligned(each) for each in (x, *others)]
    leading = x.dim() - 1
    if leading == 1:
        return tensors
    return [None if each is None else each.view(-1, *each.shape[leading:]) for each in tensors]
