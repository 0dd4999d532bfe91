"""What the backward pass accepts on every back end."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    remembered,
    require_device,
    require_dtype,
    require_rank,
)


def scale_gradients(
    factor: Tensor,
    grad_q: Tensor | None,
    grad_k: Tensor | None,
    grad_weights: Tensor | None,
    dtype: torch.dtype,
    weights_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each times `factor`, in FP32, and then rounded. `dtype` is that of `q` and `k`.

    None gives a result without elements. It is one op because with short lists the host's time
    is the limit.
    """
    _check(factor, grad_q, grad_k, grad_weights, dtype)

    def like(gradient: Tensor | None, dtype: torch.dtype) -> Tensor:
        return factor.new_empty(0 if gradient is None else gradient.shape, dtype=dtype)

    return like(grad_q, dtype), like(grad_k, dtype), like(grad_weights, weights_dtype)


@remembered
def _check(
    factor: Tensor,
    grad_q: Tensor | None,
    grad_k: Tensor | None,
    grad_weights: Tensor | None,
    dtype: torch.dtype,
) -> None:
    require_device("factor", factor, grad_q=grad_q, grad_k=grad_k, grad_weights=grad_weights)
    require_dtype("factor", factor, torch.float32)
    require_rank("factor", factor)
    if grad_q is not None:
        require_dtype("grad_q", grad_q, dtype)
    for name, gradient in (("grad_k", grad_k), ("grad_weights", grad_weights)):
        if gradient is not None:
            require_dtype(name, gradient, torch.float32)
