"""Registers an op with PyTorch: schema, fake and one lazily imported back end for each device."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cann_ops_tilelang._ascend.chip import MODEL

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
        kernel = _kernel(run, module, name)
        if dispatch_key == "CPU":
            kernel = _or_on_the_model(kernel, run, backends.get("PrivateUse1"), name)
        _LIBRARY.impl(name, kernel, dispatch_key)
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def _kernel(run: Callable[..., Any], module: str, name: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return run(_backend(module, name), *args, **kwargs)

    return kernel


def _or_on_the_model(
    cpu_kernel: Callable[..., Any], run: Callable[..., Any], ascend_module: str | None, name: str
) -> Callable[..., Any]:
    """Inside `testing.ascend_model`, CPU tensors go to the Ascend back end."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if MODEL.get() is None:
            return cpu_kernel(*args, **kwargs)
        if ascend_module is None:
            raise NotImplementedError(f"{name} has no Ascend kernels to run on the model")
        return run(_backend(ascend_module, name), *args, **kwargs)

    return kernel


@functools.cache
def _backend(module: str, name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(module), name)
