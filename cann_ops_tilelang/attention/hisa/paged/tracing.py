"""The written views that `torch.compile` would get wrong without an error.

It takes each written argument apart into a tensor of the graph and a view of that, and rebuilds the
view later. Only functionalisation sees that split: a fake looks the same wherever it was cut.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode


def check_written_views(*ops: Any) -> None:
    """Have them look at what they write whenever they are functionalised."""
    for op in ops:
        torch.library.register_torch_dispatch(op, FunctionalTensorMode, _functionalize)


def _functionalize(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    given = list(zip(op._schema.arguments, args, strict=False))
    tensors = {each.name: x for each, x in given if isinstance(x, FunctionalTensor)}
    written = [each.name for each, _ in given if each.is_write and each.name in tensors]
    for name in written:
        _check_view(name, tensors[name])
    if "page_means" in written:
        _require_one_layer(tensors["cache"], tensors["page_means"])
    return mode.__torch_dispatch__(op, types, args, kwargs)


def _base(tensor: Any) -> Any:
    """A view of another dtype is its own base, though it shares memory with the real one."""
    base = tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def _check_view(name: str, tensor: Tensor) -> None:
    base = _base(tensor)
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


def _require_one_layer(cache: Tensor, page_means: Tensor) -> None:
    """Interleaved inputs are replaced by their base, at offsets that no guard looks at."""
    base = _base(cache)
    if base is not _base(page_means) or cache.stride(0) != page_means.stride(0):
        return
    if 0 < 2 * (cache.numel() + page_means.numel()) <= base.numel():
        raise ValueError(
            "page_means lies in the tails of cache, so in a compiled graph their buffer must have "
            "no room for a second layer: allocate each layer, or page_means, by itself"
        )
