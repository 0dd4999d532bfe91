"""Registers an op with PyTorch: schema, fake and one lazily imported back end for each device."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

_NAMESPACE = "cann_ops_tilelang"

# `Library` rather than `custom_op`: a call costs about a quarter of the host time.
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")


def define(
    name: str,
    *,
    fake: Callable[..., Any],
    run: Callable[..., Any],
    backends: Mapping[str, str],
) -> Callable[..., Any]:
    """Define ``torch.ops.cann_ops_tilelang.<name>`` and return its default overload.

    Args:
        name: The op's name, which is also the name of the function in each back end.
        fake: Checks the arguments and returns empty outputs. Its signature is the schema.
        run: Called as ``run(backend_function, *args, **kwargs)``. The dispatcher drops keyword
            arguments that equal the schema's default, so it needs the same defaults as ``fake``.
        backends: For each dispatch key, the module to import when that device is first used.
    """
    schema = torch.library.infer_schema(fake, mutates_args=(), op_name=name)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_LIBRARY)
    for dispatch_key, module in backends.items():
        _LIBRARY.impl(name, _kernel(run, module, name), dispatch_key)
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def _kernel(run: Callable[..., Any], module: str, name: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return run(_backend(module, name), *args, **kwargs)

    return kernel


@functools.cache
def _backend(module: str, name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(module), name)
