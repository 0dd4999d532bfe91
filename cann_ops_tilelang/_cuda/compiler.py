"""Compiles TileLang programs for NVIDIA GPUs."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tilelang
from tilelang import PassConfigKey
from tilelang.engine.param import CompiledArtifact
from tvm.script.ir_builder import IRBuilder

from cann_ops_tilelang._jit.cache import Compiled, compile_program
from cann_ops_tilelang._jit.launch import EntryPoint, parameters_of
from cann_ops_tilelang._jit.programs import Program, Programs

# The kernels place their own barriers and bounds checks, and manage their own warps.
_PASSES = {
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True,
    PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE: True,
    PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True,
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True,
    PassConfigKey.TL_DISABLE_LOOP_UNSWITCHING: True,
}


# Different settings share most kernels, and TileLang warns when it is asked for one twice.
_COMPILED: dict[tuple[str, str], Compiled] = {}


def target_of(arch: str) -> dict[str, Any]:
    return {"kind": "cuda", "arch": arch}


def lower(program: Program, arch: str) -> CompiledArtifact:
    """It takes neither a GPU nor nvcc."""
    _restore_names(program)
    target = tilelang.tvm.target.Target(target_of(arch))
    with target, tilelang.transform.PassContext(opt_level=3, config=_passes_of(program)):
        return tilelang.lower(program, target=target)


def source(program: Program, arch: str) -> str:
    """The CUDA C++ of a program."""
    return lower(program, arch).kernel_source


def build(programs: Programs, arch: str) -> dict[str, Compiled]:
    """Compile the programs side by side, or load them from TileLang's disk cache."""
    target = target_of(arch)
    with ThreadPoolExecutor(len(programs)) as threads:
        jobs = {name: threads.submit(_build, trace(), target) for name, trace in programs.items()}
        return {name: job.result() for name, job in jobs.items()}


def _build(program: Program, target: Mapping[str, Any]) -> Compiled:
    _restore_names(program)
    key = program.script(show_meta=True), str(target)
    if key not in _COMPILED:
        compiled = compile_program(program, target=target, pass_configs=_passes_of(program))
        symbol = str(program.attrs["global_symbol"])
        entry = getattr(compiled, "_tilelang_cache_path", None)
        # The bare entry point, without several microseconds of Python around each launch. It
        # takes torch's current stream, and expects the tensors' device to be current.
        call = compiled.adapter.get_exportable_executable()[symbol]
        library = Path(entry, "executable.so").absolute() if entry else None
        _COMPILED[key] = Compiled(EntryPoint(call, parameters_of(program)), symbol, library)
    return _COMPILED[key]


def _passes_of(program: Program) -> dict[str, Any]:
    """A program's own settings win, where TileLang would let ours override them."""
    return {**_PASSES, **program.attrs.get("tilelang_pass_configs", {})}


def _restore_names(program: Program) -> None:
    """Tracing renames a tensor after each macro parameter that it passes through.

    A launch looks sizes up by name, so two arguments that ended up with one would share theirs.
    """
    for handle, tensor in program.buffer_map.items():
        IRBuilder.name(handle.name.removesuffix("_handle"), tensor)
