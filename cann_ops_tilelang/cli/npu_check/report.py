"""The file for a bug report. It is saved before and after each step."""

import datetime
import getpass
import os
import platform
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cann_ops_tilelang import __version__
from cann_ops_tilelang._jit.programs import PACKAGE
from cann_ops_tilelang.cli._files import save_text
from cann_ops_tilelang.cli._messages import PROGRAM
from cann_ops_tilelang.cli.npu_check.steps import DEFAULT_VARIABLES, Step

# These change what runs. No other variable is recorded.
_VARIABLES = (
    "ASCEND_LAUNCH_BLOCKING",
    "ASCEND_NPU_ARCH",
    "OPS_TILELANG_TEST_LEVEL",
    "PYTORCH_NPU_ALLOC_CONF",
    "TASK_QUEUE_ENABLE",
    "TILELANG_DEFAULT_TARGET",
)
# TileLang puts a kernel's whole source into an error, after what the compiler or the driver said.
_FIRST_LINES, _LAST_LINES, _COLUMNS = 100, 40, 400


class Report:
    def __init__(self, path: Path, given: Sequence[Path]) -> None:
        """`given` are the paths that the user gave. Their folders' names are private too."""
        self._path, self._private = path, _private_names(given)
        self._lines: list[str] = []
        self._title = ""
        self._counts = {"ok": 0, "failed": 0, "not run": 0}
        now = datetime.datetime.now(datetime.UTC)
        variables = DEFAULT_VARIABLES | dict(os.environ)
        self._write(
            f"{PROGRAM} {__version__} npu-check, {now:%Y-%m-%d %H:%M} UTC",
            " ".join(f"{name}={variables[name]}" for name in _VARIABLES if name in variables),
        )

    def start(self, title: str) -> None:
        """If the machine goes down now, the file names the step."""
        self._title = title
        self._save("", f"Unfinished: stopped during {self._public(title)}")

    def add(self, step: Step) -> None:
        self._counts["ok" if step.ok else "failed"] += 1
        lines = list(step.lines)
        if (excess := len(lines) - _FIRST_LINES - _LAST_LINES) > 0:
            lines[_FIRST_LINES:-_LAST_LINES] = [f"... {excess} lines left out"]
        lines = [f"    {self._public(line):.{_COLUMNS}}" for line in lines]
        self._write("", f"[{step.verdict}] {self._public(self._title)}", *lines)

    def skip(self, title: str, why: str) -> None:
        self._counts["not run"] += 1
        self._write("", f"[not run] {title}", f"    {why}")

    def finish(self) -> int:
        """The command's exit status."""
        self._write("", "Steps: " + ", ".join(f"{n} {what}" for what, n in self._counts.items()))
        print(f"Saved as {self._path}. Please read it before you attach it to a report.")
        return int(self._counts["failed"] > 0)

    def _public(self, text: str) -> str:
        for pattern, name in self._private:
            text = re.sub(pattern, name, text)
        return text

    def _write(self, *lines: str) -> None:
        self._lines += lines
        self._save()
        print(*lines, sep="\n", flush=True)

    def _save(self, *last: str) -> None:
        save_text(self._path, "\n".join([*self._lines, *last, ""]))


def _private_names(given: Sequence[Path]) -> list[tuple[str, str]]:
    """Patterns for what tells of the user or the machine, and what to write instead."""
    folders = {str(path.resolve().parent): "<folder>" for path in given} | {
        os.getcwd(): "<folder>",
        tempfile.gettempdir(): "<tmp>",
        os.path.expanduser("~"): "~",
        os.environ.get("ASCEND_HOME_PATH", ""): "<cann>",
        os.environ.get("TILELANG_CACHE_DIR", ""): "<cache>",
        sys.base_prefix: "<python>",
        sys.prefix: "<python>",
        str(PACKAGE.parent): "<package>",
    }
    patterns = [
        (rf"(?<![\w/>]){re.escape(folder.rstrip('/'))}(?![\w-])", folders[folder])
        for folder in sorted(folders, key=len, reverse=True)
        if folder.strip("/")
    ]
    if host := platform.node():
        patterns.append((rf"(?<![\w-]){re.escape(host)}(?![\w-])", "<host>"))
    try:
        user = re.escape(getpass.getuser())
    except (KeyError, OSError):  # in a container, a user may have no name
        return patterns
    # Only in paths, as it may be a common word.
    return [*patterns, (rf"(?<=[/_-]){user}(?=/)", "<user>")]
