"""Check an Ascend 950's set-up, run the tests and time the ops beside torch_npu's, into one file
for a bug report. With CANN but no chip, compile every kernel and run small cases under npusim. So
far this has run only on a mock driver, and never on an NPU or with a real CANN."""

import argparse
import importlib.util
import os
import re
import shutil
from pathlib import Path

from cann_ops_tilelang._errors import UserError
from cann_ops_tilelang._jit.programs import PACKAGE
from cann_ops_tilelang.bench import cases
from cann_ops_tilelang.cli._files import check_destinations
from cann_ops_tilelang.cli.npu_check.report import Report
from cann_ops_tilelang.cli.npu_check.steps import Step, run_python, simulate_python

_PROBES = f"{__name__}.probes"
_PYTEST = "pytest", "-p", "no:cacheprovider", "--color=no", "--no-header", "--disable-warnings"
# After a fault of the device every later test fails too, and says nothing new.
_PYTEST_RUN = "-v", "--tb=short", "--show-capture=stderr", "--maxfail=10"
_PYTEST_FOUND_NONE = 5
_TILELANG_PROGRESS = re.compile(r"\[TileLang:\S+:INFO\]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("npu-check.txt"),
        metavar="FILE",
        help="default: npu-check.txt",
    )
    parser.add_argument(
        "--tests",
        type=Path,
        metavar="FOLDER",
        help="a checkout's tests; default: those beside the package, which a wheel lacks",
    )
    parser.add_argument(
        "--cases",
        type=Path,
        default=Path(__file__).with_name("cases.json"),
        metavar="FILE",
        help="your own JSON manifest of what to time, as for bench",
    )
    parser.add_argument(
        "--timeout",
        type=int,
        default=900,
        metavar="SECONDS",
        help="stop a step that prints nothing for this long; default: 900",
    )


def run(options: argparse.Namespace) -> int:
    if options.timeout < 1:
        raise UserError(f"--timeout must be at least 1, got {options.timeout}")
    if options.tests and not options.tests.is_dir():
        raise UserError(f"--tests must be a folder, got {options.tests}")
    timed = cases.load(options.cases)
    check_destinations({options.cases: "--cases"}, None, options.output)
    tests = options.tests.resolve() if options.tests else _tests_beside_the_package()
    report = Report(options.output, [options.cases, *filter(None, [tests])])
    check = _Check(report, options.timeout, tests)

    # PyTorch can't be imported with a torch_npu that refuses it, so this probe imports them apart.
    check.probe("installation", "installation", autoload=False)
    if check.probe("chip", "chip").ok:
        check.tests("tests", "not nan_in_cube")
        for index, case in enumerate(timed):
            check.time(case, str(options.cases.resolve()), str(index))
        # The vendor warns that these may fault the device.
        check.tests("tests that give the cube NaN", "nan_in_cube")
    else:
        report.skip("tests and times", "there is no Ascend 950 to run them on")
        check.without_a_chip()
    return report.finish()


def _tests_beside_the_package() -> Path | None:
    """In site-packages, a folder of that name would be another project's."""
    tests = PACKAGE.with_name("tests")
    return tests if (tests / "ascend").is_dir() and (tests / "backends.py").is_file() else None


def _without_progress(step: Step) -> Step:
    """A step that failed keeps TileLang's log, which says how far it got."""
    return step.without(_TILELANG_PROGRESS.search) if step.ok else step


class _Check:
    """Only child processes touch the device, so that a crash or a hang ends one step alone."""

    def __init__(self, report: Report, timeout: int, tests: Path | None) -> None:
        self._report, self._timeout, self._tests = report, timeout, tests

    def probe(self, title: str, *arguments: str, autoload: bool = True) -> Step:
        self._report.start(title)
        step = run_python([_PROBES, *arguments], self._timeout, autoload=autoload)
        self._report.add(_without_progress(step))
        return step

    def time(self, case: cases.Case, *where: str) -> None:
        self.probe(f"{case.op}: {case.name}", "ours", *where)
        if peer := getattr(case.workload, "npu_peer_name", None):
            self.probe(f"{peer}: {case.name}", "peer", *where)

    def without_a_chip(self) -> None:
        compiling, simulating = "compiling every kernel", "small cases under npusim"
        if not (shutil.which("bisheng") or os.environ.get("BISHENG_HOME")):
            why = "these need no chip, but CANN's toolkit: install it, and source its set_env.sh"
            return self._report.skip(f"{compiling}, and {simulating}", why)
        if not self.probe(compiling, "compile_every_kernel", autoload=False).ok:
            return self._report.skip(simulating, "some kernels don't compile")
        if not shutil.which("npusim"):
            why = "npusim is not on PATH: it comes with CANN's toolkit for x86-64"
            return self._report.skip(simulating, why)
        self._report.start(simulating)
        step = simulate_python([_PROBES, "small_cases"], self._timeout)
        return self._report.add(_without_progress(step))

    def tests(self, title: str, marks: str) -> None:
        if self._tests is None:
            why = "this installation has none: pass --tests with a checkout's tests folder"
            return self._report.skip(title, why)
        if not all(map(importlib.util.find_spec, ("pytest", "hypothesis"))):
            return self._report.skip(title, "they need: pip install pytest hypothesis")
        root, command = self._tests.parent, [*_PYTEST, "-m", f"npu and {marks}"]

        self._report.start(f"finding the {title}")
        listing = [*command, f"--rootdir={root}", "--collect-only", "-q", self._tests.name]
        found = run_python(listing, self._timeout, root)
        files = dict.fromkeys(line.partition("::")[0] for line in found.lines if "::" in line)
        if found.status == _PYTEST_FOUND_NONE:
            return self._report.skip(title, "pytest finds none")
        if not found.ok:
            self._report.add(found.without(lambda line: "::" in line))
        for file in filter(lambda file: (root / file).is_file(), files):
            self._report.start(f"{title}: {file}")
            step = run_python([*command, *_PYTEST_RUN, file], self._timeout, root)
            self._report.add(
                step._replace(lines=[step.lines[-1].strip("= ")])
                if step.ok
                else step.without(lambda line: " PASSED " in line)
            )
        return None
