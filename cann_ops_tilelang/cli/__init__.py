"""The command line: a module or a subpackage for each command."""

import argparse
import io
import logging
import subprocess
import sys
from collections.abc import Sequence

from cann_ops_tilelang import __version__
from cann_ops_tilelang._errors import UserError
from cann_ops_tilelang.cli import bench, demo, npu_check, traffic, xattn_check
from cann_ops_tilelang.cli._messages import PROGRAM, one_line, print_error

_COMMANDS = {
    "demo": demo,
    "bench": bench,
    "xattn-check": xattn_check,
    "traffic": traffic,
    "npu-check": npu_check,
}

# PyTorch and TileLang have no narrower classes for a lack of memory, a compiler or a library.
_FAILURES = (
    UserError,
    ImportError,
    MemoryError,
    OSError,
    RuntimeError,
    ValueError,
    subprocess.SubprocessError,
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        PROGRAM, description="Sparse-attention operators in TileLang.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    parser.add_argument("--traceback", action="store_true", help="show all of an error")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):  # users' names may not fit its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # TileLang would print two lines for each kernel that it compiles.
    logging.getLogger("tilelang.jit.kernel").setLevel(logging.WARNING)
    try:
        status = options.run(options) or 0
        sys.stdout.flush()  # a full disk or a closed pipe may show only now
        return status
    except _FAILURES as error:
        if options.traceback:
            raise
        print_error(one_line(error))
        return 1
    except KeyboardInterrupt:
        return 130
