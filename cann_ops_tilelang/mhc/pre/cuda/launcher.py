"""Launches the CUDA kernels of `mhc_pre` and `mhc_post_pre`."""

from torch import Tensor


def mhc_pre(
    new_x: Tensor,
    new_post: Tensor,
    new_comb: Tensor,
    new_pre: Tensor,
    stats: Tensor,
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
) -> None:
    raise NotImplementedError("mhc_pre has no CUDA kernels yet")


def mhc_post_pre(
    new_residual: Tensor,
    new_x: Tensor,
    new_post: Tensor,
    new_comb: Tensor,
    new_pre: Tensor,
    stats: Tensor,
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
) -> None:
    raise NotImplementedError("mhc_post_pre has no CUDA kernels yet")
