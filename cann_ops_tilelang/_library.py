"""Registers an op with PyTorch: schema, fake and one lazily imported back end for each device."""

import functools
import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from cann_ops_tilelang._ascend.chip import MODEL

_NAMESPACE = "cann_ops_tilelang"
_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# `Library` rather than `custom_op`: a call costs about a quarter of the host time.
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")


def define(
    name: str,
    *,
    fake: Callable[..., Any],
    run: Callable[..., Any],
    backends: Mapping[str, str],
    autocast: Collection[int] = (),
) -> Callable[..., Any]:
    """Define ``torch.ops.cann_ops_tilelang.<name>`` and return its default overload.

    Args:
        name: The op's name, which is also the name of the function in each back end.
        fake: Checks the arguments and returns empty outputs. Its signature is the schema.
        run: Called as ``run(backend_function, *args, **kwargs)``. The dispatcher drops keyword
            arguments that equal the schema's default, so it needs the same defaults as ``fake``.
        backends: For each dispatch key, the module to import when that device is first used.
            Without one for ``PrivateUse1``, the op refuses an NPU's tensors.
        autocast: The positions of the tensors that `torch.autocast` lowers to its dtype.
    """
    schema = torch.library.infer_schema(fake, mutates_args=(), op_name=name)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_LIBRARY)
    for dispatch_key, module in backends.items():
        kernel = _kernel(run, module, name)
        if dispatch_key == "CPU":
            kernel = _or_on_the_model(kernel, run, backends.get("PrivateUse1"), name)
        _LIBRARY.impl(name, kernel, dispatch_key)
    if "PrivateUse1" not in backends:
        _LIBRARY.impl(name, functools.partial(_refuse_npu, name), "PrivateUse1")
    op = getattr(getattr(torch.ops, _NAMESPACE), name).default
    for device_type in ("cpu", "cuda"):
        kernel = _autocast_kernel(op, device_type, autocast)
        _LIBRARY.impl(name, kernel, f"Autocast{device_type.upper()}")
    return op


def define_backward(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Give a first derivative to an op whose schema has no defaults and no keyword arguments.

    `save` and `backward` are the `setup_context` and `backward` of a `torch.autograd.Function`.
    `torch.library.register_autograd` does the same, but rereads the schema at every call, which
    takes longer than some of the kernels.
    """

    def below_autograd(keyset: Any, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)

    class Differentiable(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, keyset: Any, *args: Any) -> Any:
            outputs = below_autograd(keyset, *args)
            save(ctx, args, outputs)
            return outputs

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            if torch.is_grad_enabled():
                raise NotImplementedError(f"{op.name()} has no second derivative (create_graph)")
            return None, *backward(ctx, *grads)

    def kernel(keyset: Any, *args: Any) -> Any:
        # Left alone, forward-mode differentiation would take the op for a constant.
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise NotImplementedError(f"{op.name()} has no forward-mode derivative")
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return Differentiable.apply(keyset, *args)
        return below_autograd(keyset, *args)

    _LIBRARY.impl(op, kernel, "Autograd", with_keyset=True)


def refuse_backward(op: Any) -> None:
    """Make differentiating an op an error. By itself, PyTorch would only warn."""

    def backward(*_: Any) -> None:
        raise NotImplementedError(f"{op.name()} is forward only: it has no backward")

    define_backward(op, lambda *_: None, backward)


def _has_tangent(argument: object) -> bool:
    return (
        isinstance(argument, torch.Tensor) and forward_ad.unpack_dual(argument).tangent is not None
    )


def _refuse_npu(name: str, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f"{name} has no Ascend kernels: it runs on NVIDIA GPUs and the CPU")


def _autocast_kernel(op: Any, device_type: str, positions: Collection[int]) -> Callable[..., Any]:
    """Unlike `torch.library.register_autocast`, this follows the dtype that the user chose."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype(device_type)
        lowered = [
            arg.to(dtype) if i in positions and arg.dtype in _AUTOCAST_DTYPES else arg
            for i, arg in enumerate(args)
        ]
        # A reference's own matmuls must keep their precision.
        with torch.autocast(device_type, enabled=False):
            return op(*lowered, **kwargs)

    return kernel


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
            return _refuse_npu(name)
        return run(_backend(ascend_module, name), *args, **kwargs)

    return kernel


@functools.cache
def _backend(module: str, name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(module), name)
