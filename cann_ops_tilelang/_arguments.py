"""Argument checks and layout fixes that every op shares."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Covers 16-byte vector loads and TMA on CUDA, and 32-byte DMA blocks on Ascend.
_ALIGNMENT = 64


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")


def require_integers(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
            raise TypeError(f"{name} must be an int, got {type(value).__name__}")


def require_types(kind: Any, **arguments: object) -> None:
    """`kind` is a class, or a tuple of them that may include `NoneType`."""
    for name, value in arguments.items():
        if isinstance(value, bool) or not isinstance(value, kind):
            kinds = [each.__name__ for each in (kind if isinstance(kind, tuple) else [kind])]
            allowed = _either(kinds).replace("NoneType", "None")
            raise TypeError(f"{name} must be {allowed}, got {type(value).__name__}")


def require_dtype(name: str, tensor: Tensor, *allowed: torch.dtype) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} must have dtype {_either(allowed)}, got {tensor.dtype}")


def require_device(first_name: str, first: Tensor, **others: Tensor) -> None:
    device = first.device
    for name, tensor in others.items():
        if tensor.device != device:
            raise ValueError(f"{name} must be on {device}, like {first_name}, got {tensor.device}")


def require_rank(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {_sizes(tensor.shape)}")


def require_shape(name: str, tensor: Tensor, axes: str, *sizes: int) -> None:
    if type(tensor) is Tensor and tensor.shape == sizes:
        return

    def message() -> str:
        return f"{name} must have shape {axes} = {_sizes(sizes)}, got {_sizes(tensor.shape)}"

    if tensor.dim() != len(sizes):
        raise ValueError(message())
    for got, expected in zip(tensor.shape, sizes, strict=True):
        _check(got == expected, message)


def require_one_of(name: str, value: int, allowed: Sequence[int]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be {_either(allowed)}, got {int(value)}")


def require_range(name: str, value: int, low: int, high: int, reason: str = "") -> None:
    if (inside := (value >= low) & (value <= high)) is not True:
        _check(
            inside, lambda: f"{name} must be from {low} to {int(high)}{reason}, got {int(value)}"
        )


def require_factor(name: str, value: float | None) -> None:
    """These bounds keep the factor that kernels derive from it well inside FP32."""
    if value is not None and not 1e-30 <= value <= 1e30:
        raise ValueError(f"{name} must be positive, from 1e-30 to 1e30, got {value}")


def _check(holds: bool, message: Callable[[], str]) -> None:
    # In a fake, a size may depend on data. `_check_value` copes with that, and `if` does not. But
    # outside an op, Dynamo can't trace its message.
    if not torch.compiler.is_dynamo_compiling():
        torch._check_value(holds, message)
    elif not holds:
        raise ValueError(message())


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself if kernels can address it as it lies, otherwise a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _either(values: Sequence[object]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def _sizes(sizes: Sequence[int]) -> list[int]:
    return [int(size) for size in sizes]
