"""Time the ops beside plain PyTorch and any installed peer."""

import argparse
import json
from pathlib import Path

from tqdm import tqdm

from cann_ops_tilelang._errors import UserError
from cann_ops_tilelang._torch import devices
from cann_ops_tilelang.bench import cases, driver
from cann_ops_tilelang.bench.table import table
from cann_ops_tilelang.cli._files import check_destinations, save_figure, save_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", choices=cases.WORKLOADS, help="default: every op")
    parser.add_argument("--tier", choices=cases.TIERS, default="smoke", help="default: smoke")
    parser.add_argument(
        "--tune",
        choices=("off", "on"),
        default="off",
        help="also search each case's kernel configurations; default: off",
    )
    parser.add_argument("--device", choices=devices.KINDS, help="default: the best one present")
    parser.add_argument(
        "--cases", type=Path, default=cases.BUILT_IN, metavar="FILE", help="your own JSON manifest"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="save the results as JSON")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw them, as .png, .svg or .pdf"
    )


def run(options: argparse.Namespace) -> None:
    device = devices.pick(options.device)
    selected = [
        case
        for case in cases.load(options.cases)
        if case.tier == options.tier and options.op in (None, case.op)
    ]
    if not selected:
        of_op = f" of {options.op}" if options.op else ""
        raise UserError(f"{options.cases} has no case{of_op} in the {options.tier} tier")
    check_destinations({options.cases: "--cases"}, options.plot, options.output)

    tune = options.tune == "on"
    report = driver.new_report(device, options.tier, tune)
    try:
        with tqdm(selected, unit="case", leave=False, disable=None) as progress:
            for case in progress:
                progress.set_description(case.name)
                report["cases"].append(driver.run_case(case, device, tune=tune))
                report["complete"] = len(report["cases"]) == len(selected)
                if options.output:
                    # After every case, so that a run which is stopped keeps what it has.
                    save_text(options.output, json.dumps(report, indent=2) + "\n")
    finally:
        if report["cases"]:
            print(table(report))
            if options.plot:
                from cann_ops_tilelang.bench import plot

                save_figure(options.plot, plot.draw(report))
