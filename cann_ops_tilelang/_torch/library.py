"""Registers an op with PyTorch, and takes each call from the dispatcher to a back end."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import MODEL
from cann_ops_tilelang._jit.programs import require_tilelang
from cann_ops_tilelang._torch import compiled_graphs
from cann_ops_tilelang._torch.autocast import AutocastRule, autocast_kernel

_NAMESPACE = "cann_ops_tilelang"

# `Library` rather than `custom_op`: a call costs about a quarter of the host time.
LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")

# Imports a launcher and returns it. That imports TileLang, which takes seconds.
Importer = Callable[[], ModuleType]

OPS: dict[Any, "Dispatch"] = {}


def define(
    contract: Callable[..., Any],
    *,
    cpu: ModuleType,
    cuda: Importer,
    ascend: Importer | None = None,
    private: bool = False,
    mutates: Collection[str] = (),
    autocast: AutocastRule = (),
) -> Any:
    """Define an op in ``torch.ops.cann_ops_tilelang``, and return its default overload.

    Each back end is a module with a function of the contract's name. That function gets the outputs
    to fill and then the contract's arguments, all by position, with their device current.

    Args:
        contract: Checks the arguments and returns empty outputs. It is also the fake, and its name
            and signature are the schema. The first argument is a tensor, or a list of them.
        cpu: The reference.
        cuda: Imports the CUDA launcher. It is called when a GPU is first used.
        ascend: The same for Ascend. Without one, the op refuses an NPU's tensors.
        private: Put an underscore before the name. Such an op may change between releases.
        mutates: The arguments that it writes. It then returns nothing, as `torch.compile` requires.
        autocast: The positions of the tensors that `torch.autocast` lowers to its dtype. Or, for
            an op with a rule of its own, a function from the arguments to the lowered arguments.
    """
    name = "_" * private + contract.__name__
    op = declare(name, contract, mutates)
    dispatch = OPS[op] = Dispatch(contract, cpu, cuda, ascend, mutates)
    torch.library.register_fake(op, dispatch.on_fake, lib=LIBRARY)
    LIBRARY.impl(name, dispatch.on_cpu, "CPU")
    LIBRARY.impl(name, dispatch.on_gpu, "CUDA")
    LIBRARY.impl(name, dispatch.on_npu, "PrivateUse1")
    for device_type, key in (("cpu", "CPU"), ("cuda", "CUDA"), ("npu", "PrivateUse1")):
        LIBRARY.impl(name, autocast_kernel(op, device_type, autocast), f"Autocast{key}")
    return op


def define_composite(name: str, function: Callable[..., Any]) -> None:
    """Define an op that only calls others, and so has their fakes, gradients and back ends."""
    LIBRARY.impl(declare(name, function), function, "CompositeImplicitAutograd")


def declare(name: str, function: Callable[..., Any], mutates: Collection[str] = ()) -> Any:
    """An op with the function's signature, and no implementation yet."""
    schema = torch.library.infer_schema(function, mutates_args=mutates, op_name=name)
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def _never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where a compiled caller falls back to eager, Dynamo would go on to trace the back end."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)  # the public way, which takes seconds to import
    return function


class Dispatch:
    """What the dispatcher calls for each device: check, allocate, and let a back end fill."""

    def __init__(
        self,
        contract: Callable[..., Any],
        cpu: ModuleType,
        cuda: Importer,
        ascend: Importer | None,
        mutates: Collection[str],
    ) -> None:
        self.contract, self.name = contract, contract.__name__
        self.reference = cpu
        self._import_cuda, self._import_ascend = cuda, ascend
        parameters = inspect.signature(contract).parameters
        defaults = [(name, parameter.default) for name, parameter in parameters.items()]
        # For each number of arguments given by position: the others, as their defaults.
        self._others = [dict(defaults[given:]) for given in range(len(defaults) + 1)]
        self._mutated = [i for i, name in enumerate(parameters) if name in mutates]
        self.before_tracing: list[Callable[[], None]] = []  # each fake call runs these first

    @functools.cached_property
    def cuda_launcher(self) -> ModuleType:
        require_tilelang()
        return self._import_cuda()

    @functools.cached_property
    def ascend_launcher(self) -> ModuleType:
        if self._import_ascend is None:
            raise NotImplementedError(
                f"{self.name} has no Ascend kernels: it runs on NVIDIA GPUs and the CPU"
            )
        require_tilelang()
        return self._import_ascend()

    def on_fake(self, *args: Any, **kwargs: Any) -> Any:
        for step in self.before_tracing:
            step()
        written = [args[i] for i in self._mutated if i < len(args) and args[i] is not None]
        compiled_graphs.note_call(written)
        return self.contract(*args, **kwargs)

    @_never_traced
    def on_cpu(self, *args: Any, **kwargs: Any) -> Any:
        """Inside `testing.ascend_model`, CPU tensors go to the Ascend back end."""
        model = MODEL.get()
        if model is None:
            return self._fill(self.reference, self.contract(*args, **kwargs), args, kwargs)
        result, launcher = self.contract(*args, **kwargs), self.ascend_launcher
        for output in _outputs(result):
            model.poison(output)
        return self._fill(launcher, result, args, kwargs)

    @_never_traced
    def on_gpu(self, *args: Any, **kwargs: Any) -> Any:
        result = self.contract(*args, **kwargs)
        return self._on_device(torch.cuda, self.cuda_launcher, result, args, kwargs)

    @_never_traced
    def on_npu(self, *args: Any, **kwargs: Any) -> Any:
        result, launcher = self.contract(*args, **kwargs), self.ascend_launcher
        return self._on_device(vars(torch)["npu"], launcher, result, args, kwargs)

    def _on_device(self, devices: Any, launcher: Any, result: Any, args: Any, kwargs: Any) -> Any:
        index = (args[0][0] if type(args[0]) is list else args[0]).get_device()
        if index == devices.current_device():
            return self._fill(launcher, result, args, kwargs)
        # TileLang launches on the current device, wherever the tensors are.
        with devices.device(index):
            return self._fill(launcher, result, args, kwargs)

    def _fill(self, back_end: ModuleType, result: Any, args: Any, kwargs: Any) -> Any:
        # The dispatcher leaves out the arguments that equal their defaults.
        if others := self._others[len(args)]:
            args = *args, *(others | kwargs).values()
        getattr(back_end, self.name)(*_outputs(result), *args)
        for position in self._mutated:
            if args[position] is not None:
                torch.autograd.graph.increment_version(args[position])
        return result


def _outputs(result: Tensor | Sequence[Tensor] | None) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else result or ()
