"""One launch for each pass."""

from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.mhc.ascend import programs
from cann_ops_tilelang.mhc.form import Form


def mhc_post(out: Tensor, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> None:
    kernels = chip_of(x.device).load(programs.forward, Form.of(x, out, comb))
    if not out.numel():
        return
    streams, channels = out.shape[-2:]
    kernels.forward(
        *_by_token((streams, channels), out),
        *_by_token((channels,), x),
        *_by_token((streams,), post),
        *_by_token((streams, channels), residual),
        *(() if comb is None else _by_token((streams**2,), comb)),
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
    arguments = _by_token((streams, channels), grad_out)
    arguments += _by_token((channels,), x, grad_x) + _by_token((streams,), post, grad_post)
    if residual is not None and comb is not None:
        arguments += _by_token((streams, channels), residual, grad_residual)
        arguments += _by_token((streams**2,), comb, grad_comb)
    kernels.backward(*arguments)


def _by_token(shape: tuple[int, ...], *tensors: Tensor) -> list[Tensor]:
    return [as_aligned(tensor).view(-1, *shape) for tensor in tensors]
