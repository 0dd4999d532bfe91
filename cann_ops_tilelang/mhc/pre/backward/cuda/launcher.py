"""Launches the CUDA kernels of `mhc_pre`'s backward pass."""

from collections.abc import Sequence

from torch import Tensor


def mhc_pre_backward(
    grad_residual: Tensor,
    grad_weight: Tensor,
    grad_scale: Tensor,
    grad_bias: Tensor,
    grad_norm_weight: Tensor,
    grad_pre: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    pre: Tensor | None,
    new_pre: Tensor,
    stats: Tensor,
    grad_streams: Tensor | None,
    grad_x: Tensor | None,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    grad_new_pre: Tensor | None,
    _wanted: Sequence[bool],
    iterations: int,
    eps: float,
    rms_eps: float,
    post_scale: float,
) -> None:
    raise NotImplementedError("mhc_pre_backward has no CUDA kernels yet")
