"""Finds compiled kernels on disk by their settings.

TileLang finds a kernel in its cache by the traced program, and importing and tracing an op's
programs takes seconds. So each list of programs gets a small file that names their libraries. It
holds only for the package's source as it is, and for all else that TileLang's own key names.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import tilelang
from tilelang.cache.kernel_cache import KernelCache
from tilelang.transform.pass_config import normalize_pass_configs

from cann_ops_tilelang._jit import cache
from cann_ops_tilelang._jit.launch import EntryPoint
from cann_ops_tilelang._jit.programs import IMPORTED_AT, PACKAGE, source_checksum


def read(description: str) -> dict[str, EntryPoint] | None:
    """None unless the list's file, and every library that it names, is there and whole.

    `description` names the list, its settings, the target and the compiler.
    """
    if not tilelang.is_cache_enabled():
        return None
    try:
        entries = json.loads(_path(description).read_bytes())
        return {name: _entry_point(**entry) for name, entry in entries.items()}
    except (OSError, ValueError):
        return None


def write(description: str, kernels: Mapping[str, cache.Compiled]) -> None:
    # A cache that can't be written only makes the next start slower.
    with contextlib.suppress(OSError):
        entries = {
            name: {
                "library": str(path),
                "checksum": cache.checksum(path),
                "symbol": symbol,
                "parameters": entry_point.parameters,
            }
            for name, (entry_point, symbol, path) in kernels.items()
            if path is not None
        }
        # After an edit or an upgrade, this process may have traced what is no longer on disk.
        edited = any(path.stat().st_mtime > IMPORTED_AT for path in PACKAGE.rglob("*.py"))
        if len(entries) == len(kernels) and not edited:
            _path(description).parent.mkdir(exist_ok=True)
            _path(description).write_text(json.dumps(entries), "utf-8")


def _entry_point(library: str, checksum: str, symbol: str, parameters: Sequence[str]) -> EntryPoint:
    return EntryPoint(_open(library, checksum, symbol), tuple(parameters))


@functools.cache
def _open(library: str, checksum: str, symbol: str) -> Callable[..., None]:
    # Loading a truncated library would kill the process.
    if cache.checksum(Path(library)) != checksum:
        raise ValueError(f"{library} has changed")
    return tilelang.tvm.runtime.load_module(library)[symbol]


def _path(description: str) -> Path:
    # TileLang's build and host, and the options that the environment sets.
    tools = KernelCache._get_base_key(), normalize_pass_configs({})
    key = description, source_checksum(), tools
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    return cache.root() / PACKAGE.name / f"{name}.json"
