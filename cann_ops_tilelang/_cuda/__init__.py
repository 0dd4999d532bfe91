"""Compiles TileLang programs for NVIDIA GPUs."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import tilelang
import torch
from tilelang import PassConfigKey
from tvm.script.ir_builder import IRBuilder

Program = Any  # a TileLang PrimFunc
Kernel = Callable[..., None]

AMPERE, ADA, HOPPER = "sm_80", "sm_89", "sm_90a"

# The kernels place their own barriers and bounds checks, and manage their own warps.
_PASSES = {
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True,
    PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE: True,
    PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True,
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True,
    PassConfigKey.TL_DISABLE_LOOP_UNSWITCHING: True,
}

# Different settings share most kernels, and TileLang warns when it is asked for one twice.
_KERNELS: dict[tuple[str, str], Kernel] = {}


def fp8_architecture(device: torch.device) -> str:
    """The nvcc architecture of a GPU, which must have FP8 tensor cores."""
    return _architecture(device, "FP8", (8, 9), "Ada, Hopper, Blackwell")


def bf16_architecture(device: torch.device) -> str:
    """The nvcc architecture of a GPU, which must have BF16 tensor cores."""
    return _architecture(device, "BF16", (8, 0), "Ampere, Ada, Hopper, Blackwell")


def _architecture(device: torch.device, kind: str, oldest: tuple[int, int], families: str) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip or (major, minor) < oldest:
        raise RuntimeError(
            f"this op needs an NVIDIA GPU with {kind} tensor cores (compute capability "
            f"{oldest[0]}.{oldest[1]} or later: {families}), "
            f"got {torch.cuda.get_device_name(device)} ({major}.{minor})"
        )
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def on_device_of(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Kernels launch on the current device."""
    return torch.accelerator.device_index(tensor.get_device())


def source(program: Program, arch: str) -> str:
    """The CUDA C++ of a program. It takes neither a GPU nor nvcc."""
    _restore_names(program)
    target = tilelang.tvm.target.Target(_target(arch))
    passes = {**program.attrs.get("tilelang_pass_configs", {}), **_PASSES}
    with target, tilelang.transform.PassContext(opt_level=3, config=passes):
        return tilelang.lower(program, target=target).kernel_source


def build(programs: Mapping[str, Program], arch: str) -> dict[str, Kernel]:
    """Compile the programs side by side, or load them from TileLang's disk cache."""
    with ThreadPoolExecutor(len(programs)) as threads:
        kernels = threads.map(lambda program: _kernel(program, _target(arch)), programs.values())
        return dict(zip(programs, kernels, strict=True))


def _kernel(program: Program, target: Mapping[str, str]) -> Kernel:
    _restore_names(program)
    key = program.script(show_meta=True), str(target)
    if key not in _KERNELS:
        compiled = tilelang.compile(
            program, target=target, execution_backend="tvm_ffi", pass_configs=_PASSES
        )
        # The bare entry point, without several microseconds of Python around each launch. It
        # takes torch's current stream, and expects the tensors' device to be current.
        executable = compiled.adapter.get_exportable_executable()
        _KERNELS[key] = executable[program.attrs["global_symbol"]]
    return _KERNELS[key]


def _restore_names(program: Program) -> None:
    """Tracing renames a tensor after each macro parameter that it passes through.

    A launch looks sizes up by name, so two arguments that ended up with one would share theirs.
    """
    for handle, tensor in program.buffer_map.items():
        IRBuilder.name(handle.name.removesuffix("_handle"), tensor)


def _target(arch: str) -> dict[str, str]:
    return {"kind": "cuda", "arch": arch}
