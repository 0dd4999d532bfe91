"""Finds compiled kernels on disk by their settings.

TileLang finds a kernel in its cache by the traced program, and importing and tracing an op's
programs takes seconds. So each list of programs gets a small file that names their libraries. It
holds only for the package's source as it is, and for all else that TileLang's own key names.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import tilelang
from tilelang.cache.kernel_cache import KernelCache
from tilelang.contrib import nvcc
from tilelang.transform.pass_config import normalize_pass_configs

from cann_ops_tilelang import _kernel_cache
from cann_ops_tilelang._cuda.compiler import Compiled
from cann_ops_tilelang._programs import IMPORTED_AT, PACKAGE, Kernel, source_checksum


def read(description: str) -> dict[str, Kernel] | None:
    """None unless the list's file, and every library that it names, is there and whole."""
    if not tilelang.is_cache_enabled():
        return None
    try:
        entries = json.loads(_path(description).read_bytes())
        return {name: _open(**entry) for name, entry in entries.items()}
    except (OSError, ValueError):
        return None


def write(description: str, kernels: Mapping[str, Compiled]) -> None:
    # A cache that can't be written only makes the next start slower.
    with contextlib.suppress(OSError):
        entries = {
            name: {"library": str(path), "checksum": _kernel_cache.checksum(path), "symbol": symbol}
            for name, (_, symbol, path) in kernels.items()
            if path is not None
        }
        # After an edit or an upgrade, this process may have traced what is no longer on disk.
        edited = any(path.stat().st_mtime > IMPORTED_AT for path in PACKAGE.rglob("*.py"))
        if len(entries) == len(kernels) and not edited:
            _path(description).parent.mkdir(exist_ok=True)
            _path(description).write_text(json.dumps(entries), "utf-8")


@functools.cache
def _open(library: str, checksum: str, symbol: str) -> Kernel:
    # Loading a truncated library would kill the process.
    if _kernel_cache.checksum(Path(library)) != checksum:
        raise ValueError(f"{library} has changed")
    return tilelang.tvm.runtime.load_module(library)[symbol]


def _path(description: str) -> Path:
    # TileLang's build and host, the compiler, and the options that the environment sets.
    tools = KernelCache._get_base_key(), nvcc.toolchain_stamp(), normalize_pass_configs({})
    key = description, source_checksum(), tools
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    return _kernel_cache.root() / PACKAGE.name / f"{name}.json"
