"""Compiles through TileLang's disk cache, and mends that cache when a file in it is damaged."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import tilelang

from cann_ops_tilelang._jit.launch import EntryPoint
from cann_ops_tilelang._jit.programs import Program


class Compiled(NamedTuple):
    """An entry point, and where a later process can find it."""

    entry_point: EntryPoint
    symbol: str
    library: Path | None  # in TileLang's disk cache, unless that is turned off


def compile_program(program: Program, **options: Any) -> Any:
    """Left alone, TileLang would refuse a truncated entry on every run from then on."""
    options["execution_backend"] = "tvm_ffi"
    try:
        return tilelang.compile(program, **options)
    except (ValueError, OSError):
        # Not every such error names its file. If none was the cause, it simply comes again.
        for entry in _entries():
            if not _is_whole(entry):
                shutil.rmtree(entry, ignore_errors=True)
    return tilelang.compile(program, **options)


def root() -> Path:
    return Path(tilelang.env.get_cache_write_dir())


def checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _entries() -> list[Path]:
    """Those of this release of TileLang alone. The cache's folder may hold anything else too."""
    release, key = tilelang.__version__.partition("+")[0], "[0-9a-f]" * 64
    return [
        entry
        for folder in ("*/kernels", "*-binaries")
        for entry in root().glob(f"{release}*/{folder}/{key}")
    ]


def _is_whole(entry: Path) -> bool:
    """An entry records the checksums of its files: a kernel's, or the compiler's one binary."""
    try:
        if entry.parent.name == "kernels":
            records = json.loads((entry / "manifest.json").read_bytes())["files"]
        else:
            (binary,) = entry.glob("kernel.*")
            records = {binary.name: json.loads((entry / "metadata.json").read_bytes())}
        return all(checksum(entry / name) == record["sha256"] for name, record in records.items())
    except (ValueError, FileNotFoundError):
        return False
