"""How the commands report an error."""

import os
import re
import sys

from cann_ops_tilelang._errors import is_out_of_memory

PROGRAM = "cann-ops-tilelang"

# TileLang puts a kernel's whole source and the command line around what the compiler said.
_COMPILER_OUTPUT = re.compile(r"^(?:Compilation error|Compiler output):\n(.*)", re.MULTILINE)


def one_line(error: Exception) -> str:
    if said := _COMPILER_OUTPUT.search(str(error)):
        return f"a kernel did not compile: {said[1]}"
    line = str(error).strip().partition("\n")[0]
    if is_out_of_memory(error) and "out of memory" not in line:
        return f"out of memory: {line}" if line else "out of memory"
    return line or type(error).__name__


def print_error(message: str) -> None:
    try:
        sys.stdout.flush()  # so that a log of both streams keeps their order
    except OSError:  # Python would try again at exit, and report that too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    print(f"{PROGRAM}: error: {message}", file=sys.stderr)
