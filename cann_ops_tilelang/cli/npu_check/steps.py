"""Runs one step in a process of its own, and stops it if it falls silent."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from cann_ops_tilelang._jit.programs import PACKAGE

# The core tests. Each further level compiles many more kernels.
DEFAULT_VARIABLES = {"OPS_TILELANG_TEST_LEVEL": "0"}

_PYTHON = sys.executable, "-P", "-u", "-X", "faulthandler", "-m"
_POLL_SECONDS, _DYING_SECONDS = 0.5, 10


class Step(NamedTuple):
    status: int | None  # None if it hung, and negative for a signal
    lines: list[str]  # what it printed; its errors and warnings too, unless it succeeded

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def verdict(self) -> str:
        if self.status is None:
            return "HUNG"
        if self.status < 0:
            return f"CRASHED: {signal.strsignal(-self.status)}"
        return "ok" if self.ok else "FAILED"

    def without(self, is_noise: Callable[[str], object]) -> "Step":
        return self._replace(lines=[line for line in self.lines if not is_noise(line)])


def run_python(
    module: Sequence[str], timeout: int, folder: Path | None = None, *, autoload: bool = True
) -> Step:
    """`autoload` is whether to import torch_npu with PyTorch."""
    # Files, as a pipe stays open for as long as a process is stuck in the driver.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        status = _run([*_PYTHON, *module], out, errors, timeout, folder, autoload)
        return Step(status, _lines(out) + ([] if status == 0 else _lines(errors)))


def simulate_python(module: Sequence[str], timeout: int) -> Step:
    """Run it under CANN's simulator of the Ascend 950.

    npusim keeps its program's output in a log, and its manual does not say that it passes the exit
    status on. So the program is a script that leaves both in files of ours.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        script, printed, verdict = folder / "case.sh", folder / "printed", folder / "status"
        script.write_text(
            f"#!/bin/sh\n{shlex.join([*_PYTHON, *module])} >>{shlex.quote(str(printed))} 2>&1\n"
            f"echo $? >{shlex.quote(str(verdict))}\n"
        )
        script.chmod(0o700)
        command = ["npusim", "record", str(script), "-s", "Ascend950", "-o", name]
        with printed.open("a+b") as out:
            status = _run(command, out, out, timeout, folder, autoload=True)
            lines = _lines(out)
        if status != 0:
            return Step(status, lines)
        if not verdict.exists():
            return Step(1, [*lines, "npusim ended before its program did"])
        return Step(int(verdict.read_text()), lines)


def _run(
    command: Sequence[str],
    out: IO[bytes],
    errors: IO[bytes],
    timeout: int,
    folder: Path | None,
    autoload: bool,
) -> int | None:
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)])
    variables = {
        **DEFAULT_VARIABLES,
        **os.environ,
        "PYTHONIOENCODING": "utf-8",
        "PYTHONPATH": os.pathsep.join(paths),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(autoload)),
    }
    # In a process group of its own, so that what it has started ends with it.
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=out,
        stderr=errors,
        cwd=folder,
        env=variables,
        process_group=0,
    )
    try:
        return _wait(child, out, timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_DYING_SECONDS)


def _wait(child: subprocess.Popen[bytes], out: IO[bytes], timeout: int) -> int | None:
    """Only its output is a sign of life: a stuck runtime may go on warning."""
    printed, deadline = 0, time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(_POLL_SECONDS)
        if (size := os.fstat(out.fileno()).st_size) > printed:
            printed, deadline = size, time.monotonic() + timeout
    return None


def _lines(file: IO[bytes]) -> list[str]:
    file.seek(0)
    return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
