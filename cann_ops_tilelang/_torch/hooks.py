"""What others have hooked into a module or a function. PyTorch has no public way to ask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module

_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def own_hooks(layer: nn.Module) -> list[Callable[..., Any]]:
    return [hook for table in _TABLES for hook in getattr(layer, table).values()]


def has_global_hooks() -> bool:
    """Those of `register_module_forward_hook` and its like, which every module runs."""
    return any(getattr(module, f"_global{table}") for table in _TABLES)


def is_under_context_parallel() -> bool:
    """PyTorch's `context_parallel` replaces `scaled_dot_product_attention` with its own."""
    dense = nn.functional.scaled_dot_product_attention
    # Dynamo can't trace a look at the built-in function's module.
    if dense is torch._C._nn.scaled_dot_product_attention:
        return False
    return (getattr(dense, "__module__", None) or "").startswith("torch.distributed")
