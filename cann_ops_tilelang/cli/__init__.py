"""The command line: a module or a subpackage for each command."""

import argparse
import logging
from collections.abc import Sequence

from cann_ops_tilelang._errors import UserError
from cann_ops_tilelang.cli import bench, demo, traffic, xattn_check
from cann_ops_tilelang.cli._messages import PROGRAM, print_error

_COMMANDS = {"demo": demo, "bench": bench, "xattn-check": xattn_check, "traffic": traffic}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        PROGRAM, description="Sparse-attention operators in TileLang.", allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)

    # TileLang would print two lines for each kernel that it compiles.
    logging.getLogger("tilelang.jit.kernel").setLevel(logging.WARNING)
    try:
        return options.run(options) or 0
    except (UserError, OSError) as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        return 130
