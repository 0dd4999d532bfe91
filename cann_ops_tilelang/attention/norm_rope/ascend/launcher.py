"""Launches the Ascend kernels of `norm_rope`."""

from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.norm_rope.form import Form

from . import programs


def norm_rope(
    out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, inverse: bool
) -> None:
    kernels = chip_of(x.device).load(programs.forward, Form.of(x, cos, eps), out is x)
    if x.numel():
        kernels.forward(
            x=as_aligned(x, strided=True),
            cos=as_aligned(cos),
            sin=as_aligned(sin),
            eps=eps or 0.0,
            direction=-1.0 if inverse else 1.0,
            out=out,
        )


def norm_rope_in_place(
    x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, inverse: bool
) -> None:
    rows = as_aligned(x, strided=True)
    norm_rope(rows, rows, cos, sin, eps, inverse)
    if rows is not x:
        x.copy_(rows)


def norm_rope_backward(
    grad_x: Tensor, grad_out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, eps: float, inverse: bool
) -> None:
    kernels = chip_of(x.device).load(programs.backward, Form.of(x, cos, eps))
    if x.numel():
        kernels.backward(
            x=as_aligned(x, strided=True),
            grad_out=as_aligned(grad_out, strided=True),
            cos=as_aligned(cos),
            sin=as_aligned(sin),
            eps=eps,
            direction=-1.0 if inverse else 1.0,
            grad_x=grad_x,
        )
