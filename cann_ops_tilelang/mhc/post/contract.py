"""What `mhc_post` accepts, and the shapes of its results."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    require_device,
    require_dtype,
    require_range,
    require_shape,
)

MAX_STREAMS = 8
# The kernels count tokens, and a token's elements, in 32 bits. Only addresses have 64 bits.
MAX_TOKENS = 2**30
MAX_CHANNELS = 2**27


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    if x.dim() == 0:
        raise ValueError("x must have shape [..., C], got []")
    if residual.dim() != x.dim() + 1:
        raise ValueError(
            f"residual must have shape [..., n, C], with {x.dim() + 1} dimensions where x has "
            f"{x.dim()}, got {residual.dim()}"
        )
    *leading, channels = x.shape
    streams = residual.shape[-2]
    require_dtype("x", x, *FLOAT_DTYPES)
    require_dtype("residual", residual, *FLOAT_DTYPES)
    require_dtype("post", post, torch.float32)
    require_device("x", x, residual=residual, post=post)
    require_shape("residual", residual, "[..., n, C]", *leading, streams, channels)
    require_range("residual's number of streams n", streams, 1, MAX_STREAMS)
    require_shape("post", post, "[..., n]", *leading, streams)
    require_range("x's number of channels C", channels, 0, MAX_CHANNELS)
    require_range("x's number of tokens", math.prod(leading), 0, MAX_TOKENS)
    if comb is not None:
        require_dtype("comb", comb, torch.float32)
        require_device("x", x, comb=comb)
        require_shape("comb", comb, "[..., n, n]", *leading, streams, streams)
    return residual.new_empty(residual.shape)


def mhc_post_backward(
    grad_out: Tensor, x: Tensor, post: Tensor, residual: Tensor | None, comb: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradient of each input.

    For the identity, `residual` and `comb` are both None, and their gradients are empty tensors.
    """
    grad_x, grad_post, grad_residual, grad_comb = (
        x.new_empty(0) if each is None else each.new_empty(each.shape)
        for each in (x, post, residual, comb)
    )
    return grad_x, grad_post, grad_residual, grad_comb
