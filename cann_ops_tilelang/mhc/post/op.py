"""`mhc_post` and its registration."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    require_dtype,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.autograd import define_backward
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.mhc.post import contract, reference


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None = None) -> Tensor:
    """Add a layer's output to n residual streams, and mix the streams (mHC, arXiv 2512.24880).

    ``out[..., o, :] = post[..., o] * x + sum over i of comb[..., i, o] * residual[..., i, :]``

    Args:
        x: ``[..., C]`` output of the layer, in bfloat16, float16 or float32.
        residual: ``[..., n, C]`` streams, in any of the same three. n is from 1 to 8.
        post: ``[..., n]`` weight of ``x`` in each new stream, in any of the same three.
        comb: ``[..., n, n]`` weight of each old stream (row) in each new one (column), likewise.
            ``None`` is the identity.

    Returns:
        The new streams, like ``residual``: summed in float32 and rounded once to its dtype.
    """
    require_tensors(x=x, residual=residual, post=post)
    require_optional_tensors(comb=comb)
    gates = as_fp32("post", post), None if comb is None else as_fp32("comb", comb)
    return _FORWARD(x, residual, *gates)


def as_fp32(name: str, weights: Tensor) -> Tensor:
    """The kernels take weights only in FP32. A token has few, so converting them costs little."""
    if weights.dtype is torch.float32:
        return weights
    require_dtype(name, weights, *FLOAT_DTYPES)
    return weights.float()


def to_save(
    x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None
) -> tuple[Tensor | None, ...]:
    """What `gradients` takes after `grad_out`."""
    return x, post, None if comb is None else residual, comb


def gradients(grad_out: Tensor, *saved: Tensor | None) -> tuple[Tensor | None, ...]:
    *_, comb = saved
    grad_x, grad_post, grad_residual, grad_comb = _BACKWARD(grad_out, *saved)
    if comb is None:
        return grad_x, grad_out, grad_post, None
    return grad_x, grad_residual, grad_post, grad_comb


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*to_save(*inputs))


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return gradients(grad_out, *ctx.saved_tensors)


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.mhc.post.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.mhc.post.ascend import launcher

    return launcher


_FORWARD = define(contract.mhc_post, cpu=reference, cuda=_cuda_launcher, ascend=_ascend_launcher)
_BACKWARD = define(
    contract.mhc_post_backward,
    cpu=reference,
    cuda=_cuda_launcher,
    private=True,
    ascend=_ascend_launcher,
)
define_backward(_FORWARD, _save, _backward)
