"""`npu-check` keeps every step's result, whatever the others do."""

import getpass
import json
import os
import platform
import re
import time
from pathlib import Path

import pytest

from cann_ops_tilelang.bench import cases
from cann_ops_tilelang.cli import main, npu_check
from cann_ops_tilelang.cli.npu_check import probes, steps
from cann_ops_tilelang.cli.npu_check.report import Report
from cann_ops_tilelang.cli.npu_check.steps import Step
from tests.ascend import mock
from tests.backends import has_npu
from tests.levels import level


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command, and returns its status and each step's verdict and text, by title."""
    monkeypatch.setenv("PYTEST_ADDOPTS", "")

    def run(*flags):
        status = main(["npu-check", "--output", str(tmp_path / "report.txt"), *map(str, flags)])
        found = re.findall(
            r"^\[(.*?)\] (.*)\n((?:    .*\n)*)", (tmp_path / "report.txt").read_text(), re.M
        )
        return status, {title: (verdict, text) for verdict, title, text in found}

    return run


def verdicts(report):
    return [(title, verdict) for title, (verdict, _) in report.items()]


def manifest(folder, **shapes):
    listed = [
        {"op": op, "tier": "smoke", "name": str(number), "shape": shape}
        for op, each in shapes.items()
        for number, shape in enumerate(each)
    ]
    (folder / "cases.json").write_text(json.dumps({"format_version": 1, "cases": listed}))
    return folder / "cases.json"


@pytest.fixture
def working_probes(monkeypatch):
    """Only pytest is really run."""

    def run_python(module, *args, **options):
        is_pytest = module[0] == "pytest"
        return steps.run_python(module, *args, autoload=False) if is_pytest else Step(0, ["fine"])

    monkeypatch.setattr(npu_check, "run_python", run_python)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


if not has_npu():

    def test_without_an_npu_it_says_so(check, monkeypatch):
        monkeypatch.delenv("BISHENG_HOME", raising=False)
        monkeypatch.setattr("shutil.which", lambda name: None)
        status, report = check()
        assert status == 1
        assert verdicts(report) == [
            ("installation", "FAILED"),
            ("chip", "FAILED"),
            ("tests and times", "not run"),
            ("compiling every kernel, and small cases under npusim", "not run"),
        ]
        assert "torch_npu: PROBLEM" in report["installation"][1]
        assert "tilelang: 0.1." in report["installation"][1]
        assert "PyTorch sees no NPU" in report["chip"][1]


@pytest.mark.usefixtures("working_probes")
def test_a_failure_a_crash_and_a_hang_end_only_their_own_step(check, tmp_path):
    bodies = {
        "a_faults": "pytestmark = [pytestmark, pytest.mark.nan_in_cube]\ndef test_nan(): pass",
        "b_fails": "def test_good(): pass\ndef test_bad(): assert 1 + 1 == 3",
        "c_crashes": "def test_dies(): os.kill(os.getpid(), 9)",
        "d_hangs": "def test_stuck(): time.sleep(600)",
        "e_passes": "def test_good(): pass",
        "f_is_broken": "import nothing_of_this_name",
    }
    (tests := tmp_path / "tests").mkdir()
    for name, body in bodies.items():
        head = "import os, time, pytest\npytestmark = pytest.mark.npu\n"
        (tests / f"test_{name}.py").write_text(head + body)
    timed = manifest(tmp_path, sparse_mla=[{"queries": 1, "keys": 2048}])

    status, report = check("--tests", tests, "--cases", timed, "--timeout", 8)
    assert status == 1
    assert verdicts(report)[2:] == [
        ("finding the tests", "FAILED"),
        ("tests: tests/test_b_fails.py", "FAILED"),
        ("tests: tests/test_c_crashes.py", "CRASHED: Killed"),
        ("tests: tests/test_d_hangs.py", "HUNG"),
        ("tests: tests/test_e_passes.py", "ok"),
        ("sparse_mla: 0", "ok"),
        ("npu_sparse_flash_attention: 0", "ok"),
        ("finding the tests that give the cube NaN", "FAILED"),
        ("tests that give the cube NaN: tests/test_a_faults.py", "ok"),
    ]
    texts = [text for _, text in report.values()][2:]
    expected = "nothing_of_this_name", "1 + 1", "test_dies", "test_stuck", "1 passed"
    assert all(part in text for part, text in zip(expected, texts, strict=False))
    assert "test_good" not in texts[1]
    assert str(tmp_path) not in "".join(texts)


@pytest.mark.usefixtures("working_probes")
def test_a_wheel_has_no_tests_but_is_timed(check, monkeypatch, tmp_path):
    (tmp_path / "tests").mkdir()  # another project's
    monkeypatch.setattr(npu_check, "PACKAGE", tmp_path / "cann_ops_tilelang")
    status, report = check()
    assert status == 0
    assert report["tests"][0] == "not run"
    assert "pass --tests" in report["tests"][1]
    timed = cases.load(Path(npu_check.__file__).with_name("cases.json"))
    assert all(f"{case.op}: {case.name}" in report for case in timed)


def test_a_step_that_keeps_printing_may_take_longer_than_the_timeout(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import time\nfor i in range(9): print(i); time.sleep(0.4)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert steps.run_python(["slow"], 3) == Step(0, list("012345678"))


@pytest.fixture
def install_npusim(tmp_path, monkeypatch):
    """As its manual describes it, it takes the program's output for its log."""

    def install(then='"$2" >"$6/npusim.log" 2>&1; exit 0'):
        (folder := tmp_path / "simulator").mkdir()
        usage = '[ "$1 $3 $4 $5" = "record -s Ascend950 -o" ] || exit 2'
        (folder / "npusim").write_text(f"#!/bin/sh\n{usage}\n{then}\n")
        (folder / "npusim").chmod(0o755)
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    return install


@pytest.mark.parametrize("status", [0, 3])
def test_a_simulated_step_has_its_programs_output_and_status(
    install_npusim, tmp_path, monkeypatch, status
):
    (tmp_path / "case.py").write_text(f"import sys; print(sys.argv[1]); sys.exit({status})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    install_npusim()
    assert steps.simulate_python(["case", "it's $HOME"], 20) == Step(status, ["it's $HOME"])


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("exit 0", Step(1, ["npusim ended before its program did"])),
        ("echo no licence >&2; exit 4", Step(4, ["no licence"])),
    ],
)
def test_a_simulator_that_runs_nothing_has_failed(install_npusim, script, expected):
    install_npusim(script)
    assert steps.simulate_python(["this"], 20) == expected


def test_a_silent_simulator_is_stopped_with_what_it_started(install_npusim, tmp_path):
    install_npusim(f"(sleep 2; touch {tmp_path}/survived) & wait")
    assert steps.simulate_python(["this"], 1) == Step(None, [])
    time.sleep(2)
    assert not (tmp_path / "survived").exists()


@pytest.mark.parametrize(
    ("compiles", "has_npusim", "expected"),
    [
        (True, True, ["ok", "ok"]),
        (True, False, ["ok", "not run"]),
        (False, True, ["FAILED", "not run"]),
    ],
)
def test_with_cann_and_no_chip_it_compiles_and_then_simulates(
    check, monkeypatch, compiles, has_npusim, expected
):
    fails = {"chip": True, "compile_every_kernel": not compiles}
    monkeypatch.setattr(
        npu_check, "run_python", lambda module, *_, **__: Step(int(fails.get(module[1], 0)), [])
    )
    monkeypatch.setattr(npu_check, "simulate_python", lambda *_: Step(0, []))
    monkeypatch.setattr("shutil.which", lambda name: name == "bisheng" or has_npusim)
    titles = "compiling every kernel", "small cases under npusim"
    assert verdicts(check()[1])[-2:] == list(zip(titles, expected, strict=True))


@pytest.mark.ascend
def test_a_kernel_that_does_not_compile_is_named_and_stops_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BISHENG_HOME", mock.install(tmp_path, compute=False)["BISHENG_HOME"])
    monkeypatch.setenv("MOCK_CANN_LACKS", "asc_sync_pipe")
    listed = probes.every("ascend", 32)
    two = {name: listed[name] for name in ("mla_store", "mla_combine")}
    monkeypatch.setattr(probes, "every", lambda *_: two)
    assert probes.compile_every_kernel() == 1
    assert capsys.readouterr().out.splitlines() == [
        "mla_store: PROBLEM:",
        f"    this CANN lacks asc_sync_pipe: the Ascend kernels need {probes.NEEDED_CANN}",
        "    error: use of undeclared identifier 'asc_sync_pipe'",
        "mla_combine: compiled",
    ]


def test_an_interrupted_run_keeps_its_results_and_names_the_step(check, monkeypatch, tmp_path):
    def run_python(module, *args, **options):
        if module[1] == "chip":
            raise KeyboardInterrupt
        return Step(0, ["fine"])

    monkeypatch.setattr(npu_check, "run_python", run_python)
    assert check() == (130, {"installation": ("ok", "    fine\n")})
    assert (tmp_path / "report.txt").read_text().endswith("Unfinished: stopped during chip\n")


def test_the_report_is_short_and_names_neither_user_nor_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("API_TOKEN", "secret")
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "lab-7.example")
    report = Report(tmp_path / "report.txt", [Path("/srv/plans/tests")])
    report.start("tests")
    said = "/home/ada/x.py /srv/plans/tests/y.py /data/pytest-of-ada/z on lab-7.example: metadata"
    report.add(Step(1, [said, *["x" * 900] * 900, "the end"]))
    text = (tmp_path / "report.txt").read_text()
    assert "~/x.py <folder>/tests/y.py /data/pytest-of-<user>/z on <host>: metadata" in text
    assert "TASK_QUEUE_ENABLE=2" in text
    assert "secret" not in text
    assert text.endswith("the end\n")
    assert len(text) < 2**16


@pytest.mark.parametrize(
    ("version", "old"),
    {
        "8.3.RC1": True,
        "9.1.0": True,
        "9.2.0-beta.1": True,
        "9.2.0-beta.2": False,
        "9.2.0": False,
        "9.10.0": False,
        "10.0.0": False,
    }.items(),
)
def test_an_old_cann_is_a_problem(tmp_path, monkeypatch, capsys, version, old):
    (tmp_path / "version.info").write_text(f"Version={version}\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    probes.installation()
    line = f"CANN: PROBLEM: {version} is too old" if old else f"CANN: {version}\n"
    assert line in capsys.readouterr().out


def test_a_gpu_build_of_torch_is_a_problem(monkeypatch, capsys):
    monkeypatch.setattr("torch.version.cuda", "13.0")
    assert probes.installation() == 1
    assert re.search("torch: PROBLEM: .* install the CPU build", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--timeout", "0", "--timeout must be at least 1, got 0"),
        ("--tests", "nowhere", "--tests must be a folder, got nowhere"),
        ("--output", "nowhere/report.txt", "--output must be a file in a folder that exists"),
        ("--cases", "nowhere.json", "No such file"),
    ],
)
def test_a_bad_flag_is_refused_before_any_step(capsys, tmp_path, monkeypatch, flag, value, message):
    monkeypatch.chdir(tmp_path)
    assert main(["npu-check", flag, value]) == 1
    assert message in capsys.readouterr().err
    assert not os.listdir()


if level() == 2:

    @pytest.mark.ascend
    def test_every_step_passes_on_the_mock_driver(check, tmp_path, monkeypatch):
        """The model does our kernels' work, and the peers are as their manual defines them."""
        for name, value in mock.install(tmp_path, compute=True).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("OPS_TILELANG_TEST_LEVEL", "0")
        monkeypatch.setenv("PYTEST_ADDOPTS", "-k 'worked_by_hand or the_window_change_nothing'")
        paged = {"requests": [1, 2], "keys": [700, 500], "queries": [3, 1], "heads": 16}
        paged |= {"table_width": 12, "topk_tokens": 100}
        attention = {"queries": 2, "keys": 500, "requests": 2, "heads": 8, "topk": 128}
        timed = manifest(
            tmp_path,
            indexer_loss=[{"queries": 2, "keys": 1100, "heads": 32, "topk": 1024}],
            hisa_indexer_paged=[paged, paged | {"block_topk": 6}, paged | {"candidate_topk": 120}],
            sparse_mla=[
                attention,
                attention | {"quantized": True},
                attention | {"passes": "backward"},
                attention | {"quantized": True, "cache_format": "vllm_ascend"},
            ],
            v4_attention=[{"queries": 2, "entries": 200, "heads": 8, "topk": 70, "passes": "both"}],
            mhc_pre=[{"tokens": 3, "channels": 64}],
        )
        status, report = check("--cases", timed)
        assert (status, {verdict for verdict, _ in report.values()}) == (0, {"ok"})
        assert "1 passed" in report["tests: tests/mhc/post/test_results.py"][1]
        assert "100.00% of the picks are the same" in report["npu_quant_lightning_indexer: 0"][1]
        assert "picks not compared" in report["npu_quant_lightning_indexer: 1"][1]
        assert "our candidates find" in report["npu_quant_lightning_indexer: 2"][1]
        for case in (
            "flash_attention: 0",
            "flash_attention: 1",
            "flash_attention_grad: 2",
            "flash_attention: 3",
            "lightning_indexer_grad_kl_loss: 0",
        ):
            assert re.search(r"(?s)µs.*by 0\.", report[f"npu_sparse_{case}"][1])
        assert re.search(r"(?s)µs.*by 0\.", report["npu_mhc_pre: 0"][1])
        assert not any("TileLang" in text for _, text in report.values())
        assert list(report)[-1].startswith("tests that give the cube NaN: ")

    @pytest.mark.ascend
    def test_the_steps_without_a_chip_pass_on_the_mock(
        check, tmp_path, monkeypatch, install_npusim
    ):
        """The mock's torch_npu, and so its chip, is there only under the simulator."""
        variables = mock.install(tmp_path, compute=True)
        paths = variables.pop("PYTHONPATH")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        install_npusim(f'PYTHONPATH={paths}:$PYTHONPATH "$2" >/dev/null')
        _, report = check()
        compiled, simulated = report["compiling every kernel"], report["small cases under npusim"]
        assert (report["chip"][0], compiled[0], simulated[0]) == ("FAILED", "ok", "ok")
        assert compiled[1].count(": compiled") == len(probes.every("ascend", 32))
        assert simulated[1].count("100.00% of the picks are the same") == 2
        assert simulated[1].count("our result differs by 0.") == 4
