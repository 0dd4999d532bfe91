"""Compile the model and its kernels with the host's C++ compiler, into TileLang's cache."""

import ctypes
import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import tilelang
from tilelang import env

from .results import AscendModelError

_HERE = Path(__file__).parent
INCLUDES = (_HERE / "include", Path(env.TILELANG_TEMPLATE_PATH))
MACHINE_SOURCES = sorted(_HERE.glob("src/*.cpp"))

_NEEDS_COMPILER = "the Ascend model needs a C++20 compiler, as c++ or in $CXX"

_FLAGS = (
    "-std=c++20",
    "-fPIC",
    "-march=native",
    "-fno-strict-aliasing",  # TileLang reinterprets registers through pointers
    "-fno-delete-null-pointer-checks",  # on-chip memories start at address 0
    "-fwrapv",
    "-w",
)
# Vectorised, but rounding wherever the chip does.
KERNEL_FLAGS = (*_FLAGS, "-O2", "-ftree-vectorize", "-fno-trapping-math", "-ffp-contract=off")
MACHINE_FLAGS = (*_FLAGS, "-O3", "-ffp-contract=fast")  # narrow floats multiply exactly in FP32


@functools.cache
def machine() -> ctypes.CDLL:
    # As one unit: the standard headers are parsed once, and the checks are inlined.
    units = "".join(f'#include "{path}"\n' for path in MACHINE_SOURCES)
    return ctypes.CDLL(str(_compile(units, MACHINE_FLAGS)))


@functools.cache
def kernel(source: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_compile(source, KERNEL_FLAGS, machine()._name)))


def _compile(source: str, flags: tuple[str, ...], *libraries: str) -> Path:
    command = [*_compiler(), *flags, *(f"-I{path}" for path in INCLUDES), "-shared"]
    key = hashlib.sha256("\0".join([source, *command, *libraries, _stamp()]).encode()).hexdigest()
    library = Path(env.TILELANG_CACHE_DIR, "ascend-model", f"{key[:32]}.so")
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        unit, built = Path(scratch, "kernel.cpp"), Path(scratch, "kernel.so")
        unit.write_text(source)
        result = _run(*command, unit, *libraries, "-o", built)
        if result.returncode:
            raise AscendModelError(_explain(result.stderr))
        built.replace(library)  # in one step, as other processes may be looking
    return library


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "LC_ALL": "C"}
    return subprocess.run(command, capture_output=True, errors="replace", env=environment)


def _explain(diagnostics: str) -> str:
    errors = re.findall(r"error: (.*)", diagnostics) or [diagnostics]
    unknown = "not declared|undeclared|no matching function|no member|deleted function"
    kind = "unknown intrinsic" if re.search(unknown, errors[0]) else "the source doesn't compile"
    return f"{kind}: " + "\n".join(errors[:5])


@functools.cache
def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(command[0]) is None:
        raise RuntimeError(f"{_NEEDS_COMPILER}: {command[0]} is missing")
    return command


@functools.cache
def _stamp() -> str:
    """All else that a binary depends on: the model, TileLang, the compiler and the processor."""
    macros = _run(*_compiler(), *_FLAGS, "-dM", "-E", "-xc++", os.devnull)
    if macros.returncode:
        cause = macros.stderr.strip() or f"exit status {macros.returncode}"
        raise RuntimeError(f"{_NEEDS_COMPILER}: {_compiler()[0]} failed: {cause}")
    files = sorted([*_HERE.rglob("*.h"), *_HERE.rglob("*.cpp")])
    return "".join(
        [tilelang.__version__, *sorted(macros.stdout.splitlines()), *map(Path.read_text, files)]
    )
