"""What `norm_rope` accepts, and the shapes of its results."""

from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    remembered,
    require_device,
    require_dtype,
    require_range,
    require_rank,
    require_shape,
)

MAX_DIM = 1024  # a warp holds a row and its gradient in registers
MAX_ROWS = 2**30


def norm_rope(x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, inverse: bool) -> Tensor:
    _check(x, cos, sin, eps)
    return x.new_empty(x.shape)


def norm_rope_in_place(
    x: Tensor, cos: Tensor, sin: Tensor, eps: float | None, inverse: bool
) -> None:
    _check(x, cos, sin, eps)


def norm_rope_backward(
    grad_out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, eps: float, inverse: bool
) -> Tensor:
    """With a norm. Without one, the gradient is the opposite rotation of `grad_out`."""
    return x.new_empty(x.shape)


@remembered
def _check(x: Tensor, cos: Tensor, sin: Tensor, eps: float | None) -> None:
    require_rank("x", x, "tokens", "heads", "D")
    require_rank("cos", cos, "tokens", "R")
    (tokens, heads, dim), rope_dim = x.shape, cos.shape[1]
    require_range("x's tokens x heads", tokens * heads, 0, MAX_ROWS)
    require_range("x's width D", dim, 2, MAX_DIM)
    require_range("cos' width R", rope_dim, 2, dim)
    if dim % 2 or rope_dim % 2:
        raise ValueError(
            f"x's width D and cos' width R must be even, got {int(dim)} and {int(rope_dim)}"
        )
    require_shape("cos", cos, "[tokens, R]", tokens, rope_dim)
    require_shape("sin", sin, "[tokens, R]", tokens, rope_dim)
    require_dtype("x", x, *FLOAT_DTYPES)
    require_dtype("cos", cos, *FLOAT_DTYPES)
    require_dtype("sin", sin, cos.dtype)
    require_device("x", x, cos=cos, sin=sin)
    if eps is not None and not 0 <= eps <= 1e30:
        raise ValueError(f"eps must be from 0 to 1e30, or None, got {eps}")
