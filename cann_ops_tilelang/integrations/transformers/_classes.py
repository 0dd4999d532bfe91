"""Changes modules of transformers into subclasses of what they were.

A *family* is one of transformers' model types. Its subclasses are in a file of that name, which
is imported only when such a model comes. So a family that transformers changes or lacks breaks no
other.
"""

import importlib
from collections.abc import Collection, Iterable
from types import CellType, ModuleType
from typing import Any

from torch import nn
from transformers.utils.deprecation import deprecate_kwarg

from cann_ops_tilelang._torch.hooks import has_global_hooks, own_hooks

# The stock modules still take this name for their cache.
renamed_cache = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


def types_in(model: nn.Module, names: Collection[str]) -> list[str]:
    """Those of the named families that the model has modules of."""
    origins = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    return [name for name in names if f"transformers.models.{name}.modeling_{name}" in origins]


def families_of(model: nn.Module, package: str, names: Collection[str]) -> list[ModuleType]:
    """Their files in `package`."""
    return [importlib.import_module(f"{package}.{name}") for name in types_in(model, names)]


def replacements(subclasses: Iterable[type]) -> dict[type, type]:
    """For each stock class, which is a subclass's last base, and for the subclass: the subclass."""
    return {was: ours for ours in subclasses for was in (ours.__bases__[-1], ours)}


def change_class(module: nn.Module, ours: Any) -> None:
    if (cell := _under_tensor_parallelism(module)) is not None:
        cell.cell_contents = ours.forward.__get__(module)
    module.__class__ = ours
    # With a `device_map`, accelerate has wrapped the stock method, and keeps it here.
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = ours.forward.__get__(module)


def is_patched(module: nn.Module) -> bool:
    """Whether this one module has another `forward`, and not just for moving data."""
    return _is_wrapped(module) and _under_tensor_parallelism(module) is None


def _is_wrapped(module: nn.Module) -> bool:
    return "forward" in vars(module) and "_old_forward" not in vars(module)


def _under_tensor_parallelism(module: nn.Module) -> CellType | None:
    """Where transformers keeps the method that it wraps, as for a layer with sharded sinks."""
    wrapper: Any = vars(module).get("forward")
    if getattr(wrapper, "__module__", None) != "transformers.distributed.tensor_parallel":
        return None
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    cell = cells.get("original_forward")
    is_own = cell is not None and cell.cell_contents == type(module).forward.__get__(module)
    return cell if is_own else None


def must_be_called(module: nn.Module) -> bool:
    """A hook may want its results, or bring its weights, as those of FSDP and offloading do."""
    accelerates_hook = vars(module).get("_hf_hook")
    is_offloaded = accelerates_hook is not None and getattr(accelerates_hook, "offload", True)
    return is_offloaded or _is_wrapped(module) or bool(own_hooks(module)) or has_global_hooks()
