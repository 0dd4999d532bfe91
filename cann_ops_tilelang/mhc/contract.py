"""What `mhc_post` accepts."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._arguments import require_device, require_dtype, require_range, require_shape

MAX_STREAMS = 8
# Kernels count tokens, and a token's elements, in 32 bits. Addresses have 64.
MAX_TOKENS = 2**30
MAX_CHANNELS = 2**27


def check(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> None:
    if x.dim() == 0:
        raise ValueError("x must have shape [..., C], got []")
    if residual.dim() != x.dim() + 1:
        raise ValueError(
            f"residual must have shape [..., n, C], with {x.dim() + 1} dimensions where x has "
            f"{x.dim()}, got {residual.dim()}"
        )
    *leading, channels = x.shape
    streams = residual.shape[-2]
    require_dtype("x", x, torch.bfloat16)
    require_dtype("residual", residual, torch.bfloat16)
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
