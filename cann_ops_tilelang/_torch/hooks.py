"""The hooks that calling a module would run. PyTorch has no public way to list them."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module

_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def own_hooks(layer: nn.Module) -> list[Callable[..., Any]]:
    return [hook for table in _TABLES for hook in getattr(layer, table).values()]


def has_global_hooks() -> bool:
    """Those of `register_module_forward_hook` and its like, which every module runs."""
    return any(getattr(module, f"_global{table}") for table in _TABLES)
