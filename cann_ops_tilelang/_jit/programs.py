"""How an op lists its kernels.

Each back end has a `programs.py`. Its functions name the kernels that a call may launch, whatever
its lengths, and a launcher hands one of them to its device's `load`. They take the op's settings,
and last the target: a CUDA architecture, or an NPU's number of cube cores. Its `every(target)`
names every kernel once, at typical settings, for CMake and the build tests.
"""

import functools
import hashlib
import importlib
import importlib.metadata
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Program = Any  # a TileLang PrimFunc

# Tracing a program takes tenths of a second, so a list holds the function that does it.
Programs = dict[str, Callable[[], Program]]

PACKAGE = Path(__file__).parents[1]
IMPORTED_AT = time.time()
TILELANG_RELEASE = "0.1.16"  # as pinned in pyproject.toml


def require_tilelang() -> str:
    """An engine may have installed its own release over ours. The CPU's back end needs none."""
    # Another release may not even import.
    imported = sys.modules.get("tilelang")
    found = imported.__version__ if imported else importlib.metadata.version("tilelang")
    if found.partition("+")[0] != TILELANG_RELEASE:
        raise RuntimeError(
            f"the kernels of cann_ops_tilelang need TileLang {TILELANG_RELEASE}, got {found}: "
            f"pip install tilelang=={TILELANG_RELEASE}"
        )
    return found


@functools.cache
def source_checksum() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(PACKAGE.rglob("*.py"))))).hexdigest()


def every(backend: str, target: str | int, **settings: int) -> Programs:
    """Those of all ops for `cuda` or `ascend`. An op ignores the `settings` that it lacks."""
    require_tilelang()
    found: Programs = {}
    for path in sorted(PACKAGE.glob(f"**/{backend}/programs.py")):
        *folders, _ = path.relative_to(PACKAGE.parent).parts
        module = importlib.import_module(".".join([*folders, "programs"]))
        listed = module.every(target, **settings)
        op = "_".join(folders[1:-1]).removeprefix("attention_")
        found |= {f"{op}_{name}": trace for name, trace in listed.items()}
    return found
