"""How the commands report an error."""

import sys

PROGRAM = "cann-ops-tilelang"


def print_error(error: object) -> None:
    sys.stdout.flush()  # so that a log of both streams keeps their order
    print(f"{PROGRAM}: error: {error}", file=sys.stderr)
