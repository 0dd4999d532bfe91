"""The command line: one module for each command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from cann_ops_tilelang._errors import UserError
from cann_ops_tilelang.cli import bench, demo

_PROGRAM = "cann-ops-tilelang"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        _PROGRAM, description="Sparse-attention operators in TileLang.", allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {"demo": demo, "bench": bench}.items():
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)

    # TileLang would print two lines for each kernel that it compiles.
    logging.getLogger("tilelang.jit.kernel").setLevel(logging.WARNING)
    try:
        options.run(options)
    except (UserError, OSError) as error:
        print(f"{_PROGRAM}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
