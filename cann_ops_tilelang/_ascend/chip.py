"""The chip that a launcher talks to: an NPU or, in tests, its model."""

import functools
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

Program = Any  # a TileLang PrimFunc
Kernel = Callable[..., None]

_TARGETS = {"auto": "ascend", "ascend": "ascend", "asc": "ascend", "pto": "pto"}


class Chip(Protocol):
    cube_cores: int
    vector_cores: int

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def build(self, program: Program) -> Kernel:
        """A function that queues `program`, given its parameters in order. It compiles once."""


# Set inside `testing.ascend_model`, where it stands in for the CPU.
MODEL: ContextVar[Chip | None] = ContextVar("ascend_model", default=None)


def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu" and (model := MODEL.get()) is not None:
        return model
    return _npu(device)


def target() -> str:
    """TileLang's code generator: `ascend` for AscendC, or `pto`."""
    name = os.environ.get("TILELANG_DEFAULT_TARGET", "auto").strip()
    if name not in _TARGETS:
        raise ValueError(
            f"TILELANG_DEFAULT_TARGET must be auto, ascend or pto on an NPU, got {name!r}"
        )
    return _TARGETS[name]


class _Npu:
    def __init__(self, device: torch.device) -> None:
        npu = getattr(torch, "npu", None)
        if device.type != "npu" or npu is None:
            raise RuntimeError(
                f"the Ascend kernels need tensors on an npu device of torch_npu, got {device}"
            )
        name = npu.get_device_name(device)
        if not name.startswith("Ascend950"):
            raise RuntimeError(f"the Ascend kernels need an Ascend 950, but {device} is {name}")
        properties = npu.get_device_properties(device)
        self.cube_cores: int = properties.cube_core_num
        self.vector_cores: int = properties.vector_core_num
        self._device = device
        self._make_current = npu.device

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def build(self, program: Program) -> Kernel:
        return functools.partial(self._launch, _compiled(program, target()))

    def _launch(self, kernel: Kernel, *args: Tensor | int) -> None:
        # TileLang launches on the current device, wherever the tensors are.
        with self._make_current(self._device):
            kernel(*args)


_npu = functools.cache(_Npu)


@functools.cache
def _compiled(program: Program, target: str) -> Kernel:
    import tilelang
    from tilelang.contrib.bisheng import find_bisheng_path

    try:
        find_bisheng_path()
    except RuntimeError:
        raise RuntimeError(
            "the Ascend kernels need CANN's compiler, bisheng, on PATH or in $BISHENG_HOME/bin: "
            "install CANN 9.2 or later and source its set_env.sh"
        ) from None
    return tilelang.compile(program, target=target, execution_backend="tvm_ffi")
