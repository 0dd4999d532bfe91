"""Registers an op with PyTorch, and takes each call from the dispatcher to a back end."""

import functools
import importlib
import inspect
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

from cann_ops_tilelang import _compiled_graphs
from cann_ops_tilelang._ascend.chip import MODEL
from cann_ops_tilelang._programs import require_tilelang

_NAMESPACE = "cann_ops_tilelang"
_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# `Library` rather than `custom_op`: a call costs about a quarter of the host time.
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")

_Lowering = Collection[int] | Callable[..., Sequence[Any]]

_KERNELS: dict[Any, "_Kernels"] = {}


@functools.cache
def _back_end(module: str) -> ModuleType:
    if not module.endswith(".reference"):
        require_tilelang()
    return importlib.import_module(module)


def define(
    contract: Callable[..., Any],
    *,
    private: bool = False,
    ascend: bool = False,
    mutates: Collection[str] = (),
    autocast: _Lowering = (),
) -> Any:
    """Define an op in ``torch.ops.cann_ops_tilelang``, and return its default overload.

    Its back ends are the functions of the same name in the modules `reference`, `cuda.launcher` and
    `ascend.launcher` beside the contract's. Each is imported when its device is first used. It gets
    the outputs to fill and then every argument, all by position, with their device current.

    Args:
        contract: Checks the arguments and returns empty outputs. It is also the fake, and its name
            and signature are the schema. The first argument is a tensor, or a list of them.
        private: Put an underscore before the name. Such an op may change between releases.
        ascend: Whether it has Ascend kernels. Otherwise it refuses an NPU's tensors.
        mutates: The arguments that it writes. It then returns nothing, as `torch.compile` requires.
        autocast: The positions of the tensors that `torch.autocast` lowers to its dtype. Or, for
            an op with a rule of its own, a function from the arguments to the lowered arguments.
    """
    name = "_" * private + contract.__name__
    op = _declare(name, contract, mutates)
    kernels = _KERNELS[op] = _Kernels(contract, ascend, mutates)
    torch.library.register_fake(op, kernels.on_fake, lib=_LIBRARY)
    _LIBRARY.impl(name, kernels.on_cpu, "CPU")
    _LIBRARY.impl(name, kernels.on_gpu, "CUDA")
    _LIBRARY.impl(name, kernels.on_npu, "PrivateUse1")
    for device_type, key in (("cpu", "CPU"), ("cuda", "CUDA"), ("npu", "PrivateUse1")):
        _LIBRARY.impl(name, _autocast_kernel(op, device_type, autocast), f"Autocast{key}")
    return op


def define_composite(name: str, function: Callable[..., Any]) -> None:
    """Define an op that only calls others, and so has their fakes, gradients and back ends."""
    _LIBRARY.impl(_declare(name, function, ()), function, "CompositeImplicitAutograd")


def _declare(name: str, function: Callable[..., Any], mutates: Collection[str]) -> Any:
    schema = torch.library.infer_schema(function, mutates_args=mutates, op_name=name)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def _never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where a compiled caller falls back to eager, Dynamo would go on to trace the back end.

    `torch.compiler.disable` prevents that too, but takes seconds to import.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class _Kernels:
    """What the dispatcher calls for each device: check, allocate, and let a back end fill."""

    def __init__(
        self, contract: Callable[..., Any], ascend: bool, mutates: Collection[str]
    ) -> None:
        self._contract, self._name, self._ascend = contract, contract.__name__, ascend
        package = contract.__module__.rpartition(".")[0]
        self._reference, self._cuda_launcher, self._ascend_launcher = (
            f"{package}.{module}" for module in ("reference", "cuda.launcher", "ascend.launcher")
        )
        parameters = inspect.signature(contract).parameters
        defaults = [(name, parameter.default) for name, parameter in parameters.items()]
        # For each number of arguments given by position: the others, as their defaults.
        self._others = [dict(defaults[given:]) for given in range(len(defaults) + 1)]
        self._mutated = [i for i, name in enumerate(parameters) if name in mutates]

    def on_fake(self, *args: Any, **kwargs: Any) -> Any:
        written = [args[i] for i in self._mutated if i < len(args) and args[i] is not None]
        _compiled_graphs.note_call(written)
        return self._contract(*args, **kwargs)

    @_never_traced
    def on_cpu(self, *args: Any, **kwargs: Any) -> Any:
        """Inside `testing.ascend_model`, CPU tensors go to the Ascend back end."""
        model = MODEL.get()
        if model is None:
            return self._fill(self._reference, self._contract(*args, **kwargs), args, kwargs)
        self._require_ascend()
        result = self._contract(*args, **kwargs)
        for output in _outputs(result):
            model.poison(output)
        return self._fill(self._ascend_launcher, result, args, kwargs)

    @_never_traced
    def on_gpu(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_accelerator("cuda", self._cuda_launcher, args, kwargs)

    @_never_traced
    def on_npu(self, *args: Any, **kwargs: Any) -> Any:
        self._require_ascend()
        return self._on_accelerator("npu", self._ascend_launcher, args, kwargs)

    def _on_accelerator(self, kind: str, module: str, args: Any, kwargs: Any) -> Any:
        result = self._contract(*args, **kwargs)
        first = args[0][0] if type(args[0]) is list else args[0]
        devices, index = getattr(torch, kind), first.get_device()
        if index == devices.current_device():
            return self._fill(module, result, args, kwargs)
        # TileLang launches on the current device, wherever the tensors are.
        with devices.device(index):
            return self._fill(module, result, args, kwargs)

    def _fill(self, module: str, result: Any, args: Any, kwargs: Any) -> Any:
        # The dispatcher leaves out the arguments that equal their defaults.
        if others := self._others[len(args)]:
            args = *args, *(others | kwargs).values()
        getattr(_back_end(module), self._name)(*_outputs(result), *args)
        for position in self._mutated:
            if args[position] is not None:
                torch.autograd.graph.increment_version(args[position])
        return result

    def _require_ascend(self) -> None:
        if not self._ascend:
            raise NotImplementedError(
                f"{self._name} has no Ascend kernels: it runs on NVIDIA GPUs and the CPU"
            )


def _outputs(result: Tensor | Sequence[Tensor] | None) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else result or ()


def define_backward(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Give a first derivative to an op whose schema has no defaults and no keyword arguments.

    `save` and `backward` are the `setup_context` and `backward` of a `torch.autograd.Function`.
    `torch.library.register_autograd` does the same, but rereads the schema at every call, which
    takes longer than some of the kernels.
    """

    direct = {DispatchKey.CPU: _KERNELS[op].on_cpu, DispatchKey.CUDA: _KERNELS[op].on_gpu}

    def below_autograd(keyset: Any, *args: Any) -> Any:
        keyset &= torch._C._after_autograd_keyset
        with torch._C._AutoDispatchBelowAutograd():
            # With no mode or subclass in between, the dispatcher would only repack the arguments.
            on_device = direct.get(keyset.highestPriorityTypeId())
            return op.redispatch(keyset, *args) if on_device is None else on_device(*args)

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


def refuse_backward(*ops: Any) -> None:
    """Make differentiating them an error. By itself, PyTorch would only warn."""

    def save(ctx: Any, args: Sequence[Any], _outputs: Any) -> None:
        ctx.inputs = [
            (x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in args
        ]

    def backward(op: Any, ctx: Any, *grads: Tensor) -> list[Tensor | None]:
        never = refusal(op.name(), *grads)
        return [like and never.expand(like[0]).to(like[1]) for like in ctx.inputs]

    for op in ops:
        define_backward(op, save, functools.partial(backward, op))


def refusal(name: str, *grads: Tensor) -> Tensor:
    """A scalar for a backward pass to build its results on. To compute it raises."""
    return _NO_BACKWARD(grads, name)


def _no_backward(grads: Sequence[Tensor], name: str) -> Tensor:
    raise NotImplementedError(f"{name} is forward only: it has no backward")


# An op, so that it raises when it runs: `torch.compile` traces a backward that may never be called.
_NO_BACKWARD = _declare("_no_backward", _no_backward, ())
_LIBRARY.impl(_NO_BACKWARD, _no_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    _NO_BACKWARD, lambda grads, _: grads[0].new_empty((), dtype=torch.float32), lib=_LIBRARY
)


def _has_tangent(argument: object) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None


def lower(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As autocast does, which leaves FP64, FP8 and integers alone."""
    return tensor.to(dtype) if tensor.dtype in _AUTOCAST_DTYPES else tensor


def _autocast_kernel(op: Any, device_type: str, lowering: _Lowering) -> Callable[..., Any]:
    """Unlike `torch.library.register_autocast`, this follows the dtype that the user chose."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype(device_type)
        if callable(lowering):
            lowered = lowering(*args)
        else:
            lowered = [lower(arg, dtype) if i in lowering else arg for i, arg in enumerate(args)]
        # A reference's own matmuls must keep their precision.
        with torch.autocast(device_type, enabled=False):
            return op(*lowered, **kwargs)

    return kernel
