"""The written views that `torch.compile` would get wrong without an error.

It takes each written argument apart into a tensor of the graph and a view of that, and rebuilds the
view later. Only functionalisation sees that split: a fake looks the same wherever it was cut.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.library import OPS

_Check = Callable[[Mapping[str, Tensor]], None]


def check_written_views(*ops: Any, also: _Check | None = None) -> None:
    """Have them look at what they write whenever they are functionalised.

    `also` is a further check, which gets all of a call's tensors by name.
    """
    for op in ops:
        try:
            from torch._subclasses.functional_tensor import FunctionalTensorMode
        except ImportError:
            OPS[op].before_tracing.append(functools.partial(_refuse, op))
        else:
            rule = functools.partial(_functionalize, also)
            torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule)


def _refuse(op: Any) -> None:
    raise RuntimeError(
        f"{op.name()} can't be traced with PyTorch {torch.__version__}, in which this package "
        "can't check the views that it writes: call it eagerly, or upgrade cann_ops_tilelang"
    )


def _functionalize(
    also: _Check | None, mode: Any, op: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    from torch._subclasses.functional_tensor import FunctionalTensor

    given = list(zip(op._schema.arguments, args, strict=False))
    tensors = {each.name: x for each, x in given if isinstance(x, FunctionalTensor)}
    written = [each.name for each, _ in given if each.is_write and each.name in tensors]
    for name in written:
        _check_view(name, tensors[name])
    if also is not None:
        also(tensors)
    return mode.__torch_dispatch__(op, types, args, kwargs)


def base_of(tensor: Any) -> Any:
    """A view of another dtype is its own base, though it shares memory with the real one."""
    base = tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def _check_view(name: str, tensor: Tensor) -> None:
    base = base_of(tensor)
    # Inductor would write the whole buffer back, and on torch 2.11 perhaps its old contents.
    if not base.is_base_tensor() or base.dtype != tensor.dtype:
        raise ValueError(
            f"{name} is written, so it must not come from view(dtype) or detach() inside a "
            "compiled graph: take that view outside"
        )
    if base is tensor:
        return
    # The view's offset, which counts from the storage, would be counted from the base.
    if base.storage_offset() != 0:
        raise ValueError(
            f"{name} is written, so a compiled graph must not cut it from a tensor that starts "
            f"inside its storage, got storage offset {int(base.storage_offset())}: cut it outside"
        )
    # Inductor takes a symbolic offset for 0. Guards on its symbols make it a constant.
    offset: Any = tensor.storage_offset()
    if isinstance(offset, torch.SymInt):
        for symbol in sorted(offset.node.expr.free_symbols, key=str):
            offset.node.shape_env.evaluate_expr(symbol)
