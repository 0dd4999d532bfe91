"""Work out what batched matmuls read from an Ascend 950PR's GM and L2, and what bounds them."""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path

from cann_ops_tilelang._errors import UserError
from cann_ops_tilelang.cli._files import check_destinations, save_text
from cann_ops_tilelang.cli.traffic.cases import COLUMNS, EXAMPLE, from_file, from_name
from cann_ops_tilelang.cli.traffic.report import FORMATS, as_table
from cann_ops_tilelang.traffic import ASCEND_950PR, plan_matmul


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"a name like {EXAMPLE}")
    parser.add_argument(
        "--cases",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help=f"a CSV file with the columns {', '.join(COLUMNS)}",
    )
    parser.add_argument(
        "--element-bytes", type=int, choices=(1, 2, 4), default=2, help="default: 2"
    )
    parser.add_argument(
        "--tile",
        type=int,
        nargs=2,
        default=(176, 176),
        metavar=("M", "N"),
        help="of the output; default: 176 176",
    )
    parser.add_argument(
        "--cube-cores",
        type=int,
        default=ASCEND_950PR.cube_cores,
        metavar="N",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--format", choices=FORMATS, help="default: by the ending of --output, or else a table"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="save the plans there, and print the table"
    )


def run(options: argparse.Namespace) -> None:
    if not options.names and not options.cases:
        raise UserError(f"give a CASE like {EXAMPLE}, or --cases FILE.csv")
    check_destinations(dict.fromkeys(options.cases, "--cases"), None, options.output)
    try:
        chip = dataclasses.replace(ASCEND_950PR, cube_cores=options.cube_cores)
        plan = functools.partial(
            plan_matmul, element_bytes=options.element_bytes, tile=options.tile, chip=chip
        )
        plan(1, 1, 1, 1)  # so that a bad flag is not blamed on the first case
    except ValueError as error:
        raise UserError(error) from error
    settings = {
        "element_bytes": options.element_bytes,
        "tile_m": options.tile[0],
        "tile_n": options.tile[1],
        "cube_cores": chip.cube_cores,
    }

    cases = [from_name(name) for name in options.names]
    notes: list[str] = []
    for path in options.cases:
        its_cases, its_notes = from_file(path, settings)
        cases += its_cases
        notes += its_notes
    results = []
    for case in cases:
        try:
            results.append((case, plan(*case.sizes)))
        except ValueError as error:
            raise UserError(f"{case.source}: {error}") from error

    if options.output is not None:
        write = FORMATS.get(options.format or options.output.suffix[1:].lower())
        if write is None:
            raise UserError(
                f"--output must end in .csv or .json, or come with --format, got {options.output}"
            )
        save_text(options.output, write(results, settings))
    if options.output is None and options.format in ("csv", "json"):
        print(FORMATS[options.format](results, settings), end="")
        sys.stderr.writelines(f"{note}\n" for note in notes)
    else:
        print(as_table(results, settings), *notes, sep="\n", end="\n" if notes else "")
