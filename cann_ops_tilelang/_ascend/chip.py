"""The chip that a launcher talks to: an NPU or, in tests, its model."""

import abc
import functools
import os
import re
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from cann_ops_tilelang._jit.launch import EntryPoint, parameters_of
from cann_ops_tilelang._jit.loader import Listing, Loader
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.traffic import ASCEND_950PR

_TARGETS = {"auto": "ascend", "ascend": "ascend", "asc": "ascend", "pto": "pto"}

NEEDED_CANN = "a CANN newer than 9.2.0-beta.1"
# What bisheng says of an intrinsic, a type or a header that came with a later CANN.
_UNDECLARED = re.compile(
    r"(?:undeclared identifier|unknown type name|fatal error:) '(asc_\w+|(?:c|simt)_api/\S+)'"
)
# What it says of an overload that did.
_NO_OVERLOAD = re.compile(r"no matching function for call to '(asc_\w+)'")


class Chip(Loader):
    """An Ascend 950. Each of its cube cores has two vector cores."""

    l2_bytes = ASCEND_950PR.l2_bytes

    def __init__(self, cube_cores: int, device: torch.device) -> None:
        super().__init__()
        self.cube_cores, self.vector_cores = cube_cores, 2 * cube_cores
        self._device = device

    def entry_points(
        self, listing: Listing, settings: tuple[Hashable, ...]
    ) -> dict[str, EntryPoint]:
        programs = {name: trace() for name, trace in listing(*settings, self.cube_cores).items()}
        return {
            name: EntryPoint(self.build(program), parameters_of(program))
            for name, program in programs.items()
        }

    @abc.abstractmethod
    def build(self, program: Program) -> Callable[..., None]:
        """What launches the program, given its parameters in order."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.poison(torch.empty(shape, dtype=dtype, device=self._device))

    def poison(self, tensor: Tensor) -> Tensor:
        """The model spoils memory that a kernel is about to get, to show what it leaves out."""
        return tensor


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


class _Npu(Chip):
    def __init__(self, device: torch.device) -> None:
        npu = getattr(torch, "npu", None)
        if device.type != "npu" or npu is None:
            raise RuntimeError(
                f"the Ascend kernels need tensors on an npu device of torch_npu, got {device}"
            )
        name = npu.get_device_name(device)
        if not name.startswith("Ascend950"):
            raise RuntimeError(f"the Ascend kernels need an Ascend 950, but {device} is {name}")
        super().__init__(npu.get_device_properties(device).cube_core_num, device)

    def build(self, program: Program) -> Callable[..., None]:
        return _compiled(program, target())


_npu = functools.cache(_Npu)


def require_bisheng() -> None:
    from tilelang.contrib.bisheng import find_bisheng_path

    try:
        find_bisheng_path()
    except RuntimeError:
        raise RuntimeError(
            "the Ascend kernels need CANN's compiler, bisheng, on PATH or in $BISHENG_HOME/bin: "
            f"install {NEEDED_CANN}, and source its set_env.sh"
        ) from None


@functools.cache
def _compiled(program: Program, target: str) -> Callable[..., None]:
    from cann_ops_tilelang._jit.cache import compile_program

    require_bisheng()
    try:
        return compile_program(program, target=target)
    except RuntimeError as error:
        if advice := explain_old_cann(str(error)):
            raise RuntimeError(advice) from error
        raise


def explain_old_cann(diagnostics: str) -> str | None:
    """None if bisheng's errors don't point to the release of CANN."""
    if found := _UNDECLARED.search(diagnostics):
        missing = found[1]
    elif found := _NO_OVERLOAD.search(diagnostics):
        missing = f"an overload of {found[1]}"
    else:
        return None
    return f"this CANN lacks {missing}: the Ascend kernels need {NEEDED_CANN}"
