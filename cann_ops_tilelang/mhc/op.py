"""`mhc_post` and its registration."""

from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import _library
from cann_ops_tilelang._arguments import dense, require_tensors, require_types
from cann_ops_tilelang.mhc import contract

_BACKENDS = {
    "CPU": "cann_ops_tilelang.mhc.reference",
    "CUDA": "cann_ops_tilelang.mhc.cuda.launcher",
    "PrivateUse1": "cann_ops_tilelang.mhc.ascend.launcher",
}


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None = None) -> Tensor:
    """Add a layer's output to n residual streams, and mix the streams (mHC, arXiv 2512.24880).

    ``out[..., o, :] = post[..., o] * x + sum over i of comb[..., i, o] * residual[..., i, :]``

    Args:
        x: ``[..., C]`` bfloat16 output of the layer.
        residual: ``[..., n, C]`` bfloat16 streams. n is from 1 to 8.
        post: ``[..., n]`` float32 weight of ``x`` in each new stream.
        comb: ``[..., n, n]`` float32 weight of each old stream (row) in each new one (column).
            ``None`` is the identity.

    Returns:
        The new streams, shaped like ``residual``: summed in float32 and rounded once to bfloat16.
    """
    require_tensors(x=x, residual=residual, post=post)
    require_types((Tensor, NoneType), comb=comb)
    return _FORWARD(x, residual, post, comb)


def _fake(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    contract.check(x, residual, post, comb)
    return residual.new_empty(residual.shape)


def _run(backend: Callable[..., Tensor], *arguments: Any) -> Tensor:
    contract.check(*arguments)
    x, residual, _, _ = arguments
    if x.numel() == 0:
        return residual.new_empty(residual.shape)
    return backend(*map(_dense_or_none, arguments))


def _fake_backward(
    grad_out: Tensor, x: Tensor, post: Tensor, residual: Tensor | None, comb: Tensor | None
) -> list[Tensor]:
    """The gradient of each input that is given. `residual` is given only with `comb`."""
    return [each.new_empty(each.shape) for each in (x, post, residual, comb) if each is not None]


def _run_backward(backend: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    if arguments[0].numel() == 0:
        return [torch.zero_(gradient) for gradient in _fake_backward(*arguments)]
    return backend(*map(_dense_or_none, arguments))


def _dense_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else dense(tensor)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, residual, post, comb = inputs
    ctx.save_for_backward(x, post, None if comb is None else residual, comb)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_post, *of_mixing = _BACKWARD(grad_out, *ctx.saved_tensors)
    grad_residual, grad_comb = of_mixing or (grad_out, None)
    return grad_x, grad_residual, grad_post, grad_comb


_FORWARD = _library.define("mhc_post", fake=_fake, run=_run, backends=_BACKENDS)
_BACKWARD = _library.define(
    "_mhc_post_backward", fake=_fake_backward, run=_run_backward, backends=_BACKENDS
)
_library.define_backward(_FORWARD, _save, _backward)
