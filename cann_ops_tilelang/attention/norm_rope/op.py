"""`norm_rope` and its registration."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import require_no_gradient
from cann_ops_tilelang._torch.autograd import define_backward
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.norm_rope import contract, reference


def norm_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    eps: float | None = None,
    inverse: bool = False,
    overwrite: bool = False,
) -> Tensor:
    """An optional RMSNorm without a weight, then RoPE of the last columns in neighbouring pairs.

    Args:
        x: ``[tokens, heads, D]`` bfloat16, float16 or float32. D is even, and at most 1,024.
        cos: ``[tokens, R]`` in any of those, for the last R columns. Each pair's value stands
            twice, as transformers gives it, and only the first is read. It has no gradient.
        sin: Like ``cos``.
        eps: That of the norm, or ``None`` for no norm.
        inverse: Rotate the other way.
        overwrite: The caller has no more use for ``x``. An eager call that needs no gradient then
            works in place, and without a norm a kernel touches only the rotated columns.

    Returns:
        The rows, like ``x``: computed in float32 and rounded once.
    """
    if cos.requires_grad or sin.requires_grad:
        require_no_gradient("norm_rope's angle", cos=cos, sin=sin)
    if overwrite and not x.requires_grad and not torch.compiler.is_compiling():
        _IN_PLACE(x, cos, sin, eps, inverse)
        return x
    return _FORWARD(x, cos, sin, eps, inverse)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, ctx.eps, ctx.inverse = inputs
    ctx.save_for_backward(None if ctx.eps is None else x, cos, sin)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin = ctx.saved_tensors
    if x is None:
        grad_x = _FORWARD(grad_out, cos, sin, None, not ctx.inverse)
    else:
        grad_x = _BACKWARD(grad_out, x, cos, sin, ctx.eps, ctx.inverse)
    return grad_x, None, None, None, None


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.norm_rope.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.norm_rope.ascend import launcher

    return launcher


_define = functools.partial(define, cpu=reference, cuda=_cuda_launcher, ascend=_ascend_launcher)
_FORWARD = _define(contract.norm_rope, private=True)
_IN_PLACE = _define(contract.norm_rope_in_place, private=True, mutates=["x"])
_BACKWARD = _define(contract.norm_rope_backward, private=True)
define_backward(_FORWARD, _save, _backward)
