"""What `mhc_pre` and `mhc_post_pre` accept, and the shapes of their results.

The *gates* are `pre`, `post` and `comb`. `weight` has the rows of the first one, two or three of
them, and a gate that it lacks is an empty tensor here.

The last result, `stats`, is all that the backward pass needs besides the arguments and `pre`. For
each token it holds the projection `m`, and then the factor `1 / sqrt(mean(r²) + rms_eps)` in it.
"""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    require_device,
    require_dtype,
    require_factor,
    require_range,
    require_rank,
    require_shape,
)
from cann_ops_tilelang.mhc.post.contract import MAX_CHANNELS, MAX_STREAMS, MAX_TOKENS, mhc_post

# The backward pass keeps the sums of every round. Models use 20.
MAX_ITERATIONS = 256
_LARGEST_SETTING = 1e30


def gate_rows(streams: int) -> tuple[int, int, int]:
    """The rows of `weight` that make `pre`, `post` and `comb`."""
    return streams, streams, streams * streams


def mhc_pre(
    residual: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    pre: Tensor | None,
    iterations: int,
    eps: float,
    rms_eps: float,
    post_scale: float,
    post_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns `x`, `post`, `comb`, the new `pre`, and `stats`."""
    if residual.dim() < 2:
        raise ValueError(f"residual must have shape [..., n, C], got {[*map(int, residual.shape)]}")
    *leading, streams, channels = residual.shape
    require_dtype("residual", residual, *FLOAT_DTYPES)
    require_range("residual's number of streams n", streams, 1, MAX_STREAMS)
    require_range("residual's number of channels C", channels, 1, MAX_CHANNELS)
    require_range("residual's number of tokens", math.prod(leading), 0, MAX_TOKENS)
    require_device(
        "residual",
        residual,
        weight=weight,
        scale=scale,
        bias=bias,
        norm_weight=norm_weight,
        pre=pre,
    )
    gates, rows = _check_parameters(weight, scale, bias, streams, channels)
    if norm_weight is not None:
        require_dtype("norm_weight", norm_weight, *FLOAT_DTYPES)
        require_shape("norm_weight", norm_weight, "[C]", channels)
    if pre is not None:
        require_dtype("pre", pre, torch.float32)
        require_shape("pre", pre, "[..., n]", *leading, streams)
    require_range("iterations", iterations, 1, MAX_ITERATIONS)
    require_factor("rms_eps", rms_eps)
    for name, value in ("eps", eps), ("post_scale", post_scale), ("post_eps", post_eps):
        if not 0 <= value <= _LARGEST_SETTING:
            raise ValueError(f"{name} must be from 0 to 1e30, got {value}")
    return (
        residual.new_empty((*leading, channels)),
        scale.new_empty((*leading, streams) if gates > 1 else 0),
        scale.new_empty((*leading, streams, streams) if gates > 2 else 0),
        scale.new_empty((*leading, streams)),
        scale.new_empty((*leading, rows + 1)),
    )


def _check_parameters(
    weight: Tensor, scale: Tensor, bias: Tensor, streams: int, channels: int
) -> tuple[int, int]:
    """Returns the numbers of gates and of rows."""
    require_dtype("weight", weight, *FLOAT_DTYPES)
    require_dtype("scale", scale, torch.float32)
    require_dtype("bias", bias, torch.float32)
    require_rank("scale", scale, "gates")
    require_range("scale's number of gates", scale.shape[0], 1, 3)
    gates = int(scale.shape[0])
    rows, spelled = sum(gate_rows(streams)[:gates]), ("n", "2n", "n(n + 2)")[gates - 1]
    require_shape("weight", weight, f"[{spelled}, nC] for {gates} scales", rows, streams * channels)
    require_shape("bias", bias, f"[{spelled}]", rows)
    return gates, rows


def mhc_post_pre(
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    pre: Tensor | None,
    iterations: int,
    eps: float,
    rms_eps: float,
    post_scale: float,
    post_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the new streams, and then what `mhc_pre` returns for them."""
    streams = mhc_post(x, residual, post, comb)
    settings = iterations, eps, rms_eps, post_scale, post_eps
    return streams, *mhc_pre(streams, weight, scale, bias, norm_weight, pre, *settings)
