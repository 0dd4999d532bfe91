"""What `compress` accepts, and the shapes of the results of the ops behind it."""

from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    require_device,
    require_dtype,
    require_range,
    require_shape,
)
from cann_ops_tilelang.attention.nsa.contract import (
    MAX_HEADS,
    autocasts,
    check_bounds,
    check_kernel,
    check_packed,
)


def nsa_unfold(x: Tensor, starts: Tensor, size: int, stride: int) -> Tensor:
    """The `size` tokens from each of `starts` on, as `[entries, Hkv, size, D]`. -1 gives zeros."""
    return x.new_empty(starts.shape[0], x.shape[1], size, x.shape[2])


def nsa_fold(windows: Tensor, starts: Tensor, tokens: int, stride: int) -> Tensor:
    """The gradient of `nsa_unfold`: for each token, its sum over the windows that hold it."""
    return windows.new_empty(tokens, windows.shape[1], windows.shape[3])


def nsa_locate(cu_seqlens: Tensor, tokens: int, size: int, stride: int) -> Tensor:
    """The fields of `positions.Locations`, end to end."""
    return cu_seqlens.new_empty(tokens + 2 * (tokens // stride))


def nsa_rotate(x: Tensor, positions: Tensor, theta: float, backwards: bool) -> Tensor:
    """RoPE. With `backwards`, it rotates the other way, which is its gradient."""
    return x.new_empty(x.shape)


def check_compression(
    x: Tensor,
    cu_seqlens: Tensor,
    weight: Tensor | None,
    position: Tensor | None,
    kernel_size: int,
    kernel_stride: int,
) -> None:
    autocast = autocasts(x)
    check_kernel(kernel_size, kernel_stride)
    check_packed("x", x, "T", "Hkv", "D", autocast=autocast)
    require_range("x's head count", x.shape[1], 1, MAX_HEADS)
    require_device("x", x, cu_seqlens=cu_seqlens)
    check_bounds(cu_seqlens)
    _, heads, dim = x.shape
    for name, tensor, axes, rows in (
        ("weight", weight, "[Hkv, kernel_size * D, D]", kernel_size * dim),
        ("position", position, "[Hkv, kernel_size, D]", kernel_size),
    ):
        if tensor is not None:
            require_device("x", x, **{name: tensor})
            require_shape(name, tensor, axes, heads, rows, dim)
            lowered = FLOAT_DTYPES if autocast else (x.dtype,)
            require_dtype(name, tensor, *lowered)
