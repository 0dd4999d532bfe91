"""The results of `mhc_pre`'s backward pass. The forward pass has checked its arguments."""

from collections.abc import Sequence

from torch import Tensor


def mhc_pre_backward(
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
    wanted: Sequence[bool],
    iterations: int,
    eps: float,
    rms_eps: float,
    post_scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradient of each of the first six arguments, or an empty tensor if it is not `wanted`.

    `grad_streams` is a gradient that `residual` has from elsewhere, and is added to the one from
    here. A gradient that is None counts as zero, but at least one of the other four is given.
    """
    inputs = residual, weight, scale, bias, norm_weight, pre
    grad_residual, grad_weight, grad_scale, grad_bias, grad_norm_weight, grad_pre = (
        each.new_empty(each.shape) if is_wanted and each is not None else stats.new_empty(0)
        for each, is_wanted in zip(inputs, wanted, strict=True)
    )
    return grad_residual, grad_weight, grad_scale, grad_bias, grad_norm_weight, grad_pre
