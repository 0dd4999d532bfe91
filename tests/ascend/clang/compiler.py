"""Runs a stock clang on AscendC, with `include/` in the place of CANN."""

import functools
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tilelang import env

OLDEST = 19
NEEDS_CLANG = f"needs clang {OLDEST} or later"

_INCLUDE = Path(__file__).with_name("include")
_FLAGS = (
    *("-xc++", "-std=c++20", "-ferror-limit=0", "-include", _INCLUDE / "bisheng.h"),
    *("-Wno-everything", "-Werror=constant-conversion", "-Werror=bitfield-constant-conversion"),
    *(f"-I{_INCLUDE}", f"-I{env.TILELANG_TEMPLATE_PATH}"),
)
_OWN = f"-I{_INCLUDE / 'own'}"
# Registers become SSA values, and every instruction stays where it was written.
_TO_IR = (
    *("-O1", "-fno-unroll-loops", "-fno-strict-aliasing", "-fno-delete-null-pointer-checks"),
    *("-fno-exceptions", "-Xclang", "-no-enable-noundef-analysis", "-S", "-emit-llvm", "-o-"),
)
_TO_AST = "-fsyntax-only", "-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=_simd_vf_"


class CompileError(Exception):
    """Its arguments are clang's distinct errors."""


@functools.cache
def find():
    for name in ("clang++", *(f"clang++-{release}" for release in range(OLDEST, OLDEST + 8))):
        if shutil.which(name):
            version = subprocess.check_output([name, "-dumpversion"], text=True)
            if int(version.partition(".")[0]) >= OLDEST:
                return name
    return None


def llvm_ir(source):
    return _run(source, _OWN, *_TO_IR)


def vector_functions(source):
    """Each one's syntax tree, as clang's JSON."""
    dumps = re.findall(r"(?ms)^\{$.*?^\}$", _run(source, _OWN, *_TO_AST))
    return [json.loads(dump) for dump in dumps]


def parse_with_vendor_headers(source, folder):
    """`folder` holds CANN's `c_api`."""
    with tempfile.TemporaryDirectory() as stubs:
        for name in _implementation_headers(folder):
            Path(stubs, name).parent.mkdir(parents=True, exist_ok=True)
            Path(stubs, name).touch()
        vendor = "-include", _INCLUDE / "vendor.h", f"-I{stubs}", f"-I{folder}"
        _run(source, *vendor, "-fsyntax-only")


@functools.cache
def _implementation_headers(folder):
    text = "".join(path.read_text("utf-8") for path in Path(folder, "c_api").rglob("*.h"))
    return set(re.findall(r'#include "(impl/(?:\w+/)*\w+\.h)"', text))


def _run(source, *flags):
    command = [find(), *_FLAGS, *flags, "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    if result.returncode:
        errors = re.findall(r"error: (.*)", result.stderr) or [result.stderr]
        raise CompileError(*dict.fromkeys(errors))
    return result.stdout
