"""The argument checks that ops share."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import MODEL

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FLOAT_DTYPES + INDEX_DTYPES}

_MOST_REMEMBERED = 256

_Choice = TypeVar("_Choice", int, str)


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")


def require_optional_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} must be Tensor or None, got {type(value).__name__}")


def require_integers(**arguments: Any) -> list[int]:
    """Returns them in order. NumPy's become Python's, whose arithmetic does not wrap around."""
    for name, value in arguments.items():
        if type(value) is not int:
            arguments[name] = _integer(name, value)
    return list(arguments.values())


def require_optional_integer(name: str, value: Any) -> int | None:
    if value is None or type(value) is int:
        return value
    return _integer(name, value, "an int or None")


def _integer(name: str, value: Any, allowed: str = "an int") -> Any:
    if isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be {allowed}, got {_kind(value)}")
    return int(value)


def require_flags(**arguments: Any) -> list[bool]:
    for name, value in arguments.items():
        if type(value) is not bool:
            if not isinstance(value, np.bool_):
                raise TypeError(f"{name} must be True or False, got {_kind(value)}")
            arguments[name] = bool(value)
    return list(arguments.values())


def require_number(name: str, value: object, allowed: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} must be {allowed}, got {_kind(value)}")
    return torch.sym_float(value)


def require_optional_number(name: str, value: object) -> float | None:
    return None if value is None else require_number(name, value, "a number or None")


def require_types(kind: Any, **arguments: object) -> None:
    """`kind` is a class, or a tuple of them that may include `NoneType`."""
    for name, value in arguments.items():
        if not isinstance(value, kind):
            kinds = [each.__name__ for each in (kind if isinstance(kind, tuple) else [kind])]
            allowed = _either(kinds).replace("NoneType", "None")
            raise TypeError(f"{name} must be {allowed}, got {type(value).__name__}")


def require_no_gradient(call: str, **tensors: Tensor | None) -> None:
    """For a call that autograd does not record, and which would drop a gradient in silence."""
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad:
                raise ValueError(
                    f"{call} has no gradient, so {name} must not require one, got "
                    "requires_grad=True: detach it, or make the call under torch.no_grad()"
                )


def remembered(check: Callable[..., None]) -> Callable[..., None]:
    """Skip a check for arguments like some that passed it, as those of a model's layers are.

    Of a tensor, the check may look only at the shape, the dtype and the device.
    """
    passed: set[tuple[Any, ...]] = set()

    def check_if_new(*arguments: Any) -> None:
        if type(arguments[0]) is not Tensor:  # such as a fake, whose sizes may be symbolic
            return check(*arguments)
        key = tuple(
            [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in arguments]
            + [MODEL.get() is None]  # in it, CPU tensors have an NPU's limits
        )
        if key not in passed:
            check(*arguments)
            if len(passed) >= _MOST_REMEMBERED:
                passed.clear()
            passed.add(key)

    return check_if_new


def attention_dtypes(like: Tensor) -> tuple[torch.dtype, ...]:
    """Kernels multiply in 16 bits, and the CPU's reference in FP32. A meta tensor may be either."""
    return FLOAT_DTYPES if like.device.type in ("cpu", "meta") else HALF_DTYPES


def require_dtype(name: str, tensor: Tensor, *allowed: torch.dtype) -> None:
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} must have dtype {_either(allowed)}, got {tensor.dtype}")


def require_device(first_name: str, first: Tensor, **others: Tensor | None) -> None:
    device = first.device
    for name, tensor in others.items():
        if tensor is not None and tensor.device != device:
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


def require_one_of(name: str, value: _Choice, allowed: Sequence[_Choice]) -> None:
    if value not in allowed:
        got = repr(value) if isinstance(value, str) else int(value)
        raise ValueError(f"{name} must be {_either([repr(each) for each in allowed])}, got {got}")


def require_range(name: str, value: int, low: int, high: int, reason: str = "") -> None:
    if (inside := (value >= low) & (value <= high)) is not True:
        _check(
            inside,
            lambda: f"{name} must be from {int(low)} to {int(high)}{reason}, got {int(value)}",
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


def dtype_name(tensor: Tensor) -> str:
    """As TileLang spells it."""
    return DTYPE_NAMES[tensor.dtype]


def _kind(value: object) -> str:
    if isinstance(value, np.ndarray) and torch.compiler.is_dynamo_compiling():
        return "a NumPy value, which torch.compile takes for data: convert it outside the graph"
    return type(value).__name__


def _either(values: Sequence[object]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def _sizes(sizes: Sequence[int]) -> list[int]:
    return [int(size) for size in sizes]
