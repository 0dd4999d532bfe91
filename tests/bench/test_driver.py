import json
import time

import pytest
import torch

from cann_ops_tilelang.bench import driver, timing
from cann_ops_tilelang.bench.workload import Replay
from cann_ops_tilelang.bench.workloads.hisa import Hisa
from cann_ops_tilelang.cli import main

TINY = {"queries": 2, "keys": 300, "heads": 16, "dim": 64, "topk_tokens": 100}


def case(name="tiny", **changes):
    return {"op": "hisa_indexer", "tier": "smoke", "name": name, "shape": TINY} | changes


@pytest.fixture
def bench(tmp_path):
    """Runs the command on these cases. Returns its exit code and what it saved."""

    def bench(cases, *flags, encoding="utf-8"):
        manifest, output = tmp_path / "cases.json", tmp_path / "out.json"
        if isinstance(cases, list):
            cases = json.dumps({"format_version": 1, "cases": cases}, ensure_ascii=False)
        manifest.write_text(cases, encoding)
        files = ["--cases", str(manifest), "--output", str(output)]
        code = main(["bench", "--device", "cpu", *files, *flags])
        return code, json.loads(output.read_bytes()) if output.exists() else None

    return bench


def test_the_smoke_tier_reports_consistent_figures(tmp_path, capsys):
    output = tmp_path / "out.json"
    flags = ["--op", "hisa_indexer", "--tier", "smoke", "--tune", "off", "--output", str(output)]
    assert main(["bench", *flags]) == 0
    report = json.loads(output.read_bytes())

    assert (report["tier"], report["tune"], report["complete"]) == ("smoke", False, True)
    table = capsys.readouterr().out
    assert len(report["cases"]) == 5
    for record in report["cases"]:
        assert record["tuned"] is None
        assert record["name"] in table
        for result in (record["fixed"], record["others"]["pytorch"]):
            latency = result["latency_us"]
            assert 0 < latency["p10"] <= latency["median"] <= latency["p90"]
            assert latency["runs"] >= 3
            seconds = latency["median"] / 1e6
            assert result["tflops"] == pytest.approx(record["flops"] / seconds / 1e12, abs=1e-4)
            assert result["gb_per_s"] == pytest.approx(record["bytes"] / seconds / 1e9, abs=1e-4)


def test_tuned_results_are_kept_apart(bench, monkeypatch):
    tunings = [({"delay": ms}, lambda ms=ms: time.sleep(ms / 1e3)) for ms in (40, 1, 60)]
    monkeypatch.setattr(Hisa, "tunings", lambda self, inputs: tunings)
    assert bench([case()])[1]["cases"][0]["tuned"] is None
    (record,) = bench([case()], "--tune", "on")[1]["cases"]
    assert record["tuned"]["configuration"] == {"delay": 1}
    assert record["fixed"]["configuration"] == {}


def test_a_tuning_that_runs_out_of_memory_loses(bench, monkeypatch):
    tunings = [({"size": size}, lambda size=size: bytearray(size)) for size in (2**60, 2**20)]
    monkeypatch.setattr(Hisa, "tunings", lambda self, inputs: tunings)
    (record,) = bench([case()], "--tune", "on")[1]["cases"]
    assert record["tuned"]["configuration"] == {"size": 2**20}


@pytest.mark.parametrize("method", ["inputs", "call"])
def test_a_case_that_runs_out_of_memory_is_recorded(bench, monkeypatch, capsys, method):
    def too_much():
        return torch.empty(2**60, dtype=torch.uint8)

    original = getattr(Hisa, method)

    def greedy(self, argument):
        if self.queries == 2:
            return original(self, argument)
        return too_much() if method == "inputs" else too_much

    monkeypatch.setattr(Hisa, method, greedy)
    code, report = bench([case("huge", shape=TINY | {"queries": 3}), case()])
    assert code == 0
    assert [record["fixed"]["status"] for record in report["cases"]] == ["out of memory", "ok"]
    assert "out of memory" in capsys.readouterr().out


def test_a_case_that_the_device_refuses_is_recorded(bench, monkeypatch):
    def refuse():
        raise NotImplementedError

    monkeypatch.setattr(Hisa, "call", lambda self, inputs: refuse)
    code, report = bench([case()])
    assert (code, report["cases"][0]["fixed"]) == (0, {"status": "not implemented"})


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_replay_runs_its_kernels_but_not_its_python():
    x, calls = torch.zeros(4, device="cuda"), []
    replay = Replay(lambda: calls.append(None) or x + 1)
    assert replay().tolist() == [1] * 4
    x += 1
    assert replay().tolist() == [2] * 4
    assert len(calls) == 2  # the warm-up and the capture


def test_an_interrupted_run_keeps_the_finished_cases(bench, monkeypatch, capsys):
    run_case = driver.run_case

    def interrupted(case, *args, **kwargs):
        if case.name == "second":
            raise KeyboardInterrupt
        return run_case(case, *args, **kwargs)

    monkeypatch.setattr(driver, "run_case", interrupted)
    code, report = bench([case("first"), case("second")])
    assert (code, report["complete"]) == (130, False)
    assert [record["name"] for record in report["cases"]] == ["first"]
    assert "first" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_names_stay_text_in_any_json_encoding(bench, tmp_path, encoding):
    name = "größe\N{NO-BREAK SPACE}" + r"$\nosuchsymbol$ <b>"
    code, report = bench([case(name)], "--plot", str(tmp_path / "plot.svg"), encoding=encoding)
    assert (code, report["cases"][0]["name"]) == (0, name)
    assert r"$\nosuchsymbol$ &lt;b&gt;" in (tmp_path / "plot.svg").read_text("utf-8")


def shaped(**changes):
    return [case("fine"), case(shape=TINY | changes)]


BAD_MANIFESTS = {
    "is not valid JSON: Expecting value: line 2": '{"cases":\n,}',
    "the manifest must be an object with format_version, cases": "[]",
    "format_version must be 1, got 2": '{"format_version": 2, "cases": []}',
    "cases must be a list": '{"format_version": 1, "cases": 3}',
    "case 1: a case must be an object": [7],
    "case 1 ('x'): a case lacks the field op": [{"name": "x"}],
    "case 1 (''): name must be one line of text": [case("")],
    "one line of text, got '\\x1b[31mred'": [case("\x1b[31mred")],
    "case 2 ('tiny'): name is taken": [case(), case()],
    "case 1 ('tiny'): op must be 'hisa_indexer'": [case(op="hisa")],
    "case 1 ('tiny'): tier must be 'smoke' or": [case(tier=["smoke"])],
    "case 1 ('tiny'): shape lacks the field keys": [case(shape={"queries": 1})],
    "case 2 ('tiny'): shape has no field 'head'; it takes queries": shaped(head=16),
    "case 2 ('tiny'): keys must be an int, got str": shaped(keys="300"),
    "case 2 ('tiny'): queries must be from 1 to 300": shaped(queries=301),
    "case 2 ('tiny'): heads must be from 1 to 64, got 65": shaped(heads=65),
    "case 2 ('tiny'): block_topk must be from 2 to 256": shaped(block_topk=257),
    "case 2 ('tiny'): equal_scores must be true or false": shaped(equal_scores="no"),
    "has no case in the smoke tier": [case(tier="stress")],
}


@pytest.mark.parametrize("message", BAD_MANIFESTS)
def test_a_bad_manifest_gets_one_line(bench, capsys, message):
    assert bench(BAD_MANIFESTS[message]) == (1, None)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [
        ("--output", "nowhere/out.json", "--output must be a file in a folder that exists"),
        ("--output", "cases.json", "--output would overwrite"),
        ("--plot", "plot.docx", "--plot must end in"),
    ],
)
def test_a_bad_destination_is_refused_before_the_run(bench, tmp_path, capsys, flag, name, message):
    assert bench([case()], flag, str(tmp_path / name)) == (1, None)
    assert message in capsys.readouterr().err


def test_time_that_kernels_share_counts_once():
    trace = [(0, 90, "flush"), (91, 101, "a"), (95, 120, "b"), (125, 127, "a")]
    trace += [(200, 290, "flush"), (292, 300, "a")]
    calls = timing.split_into_calls([timing.Activity(*activity) for activity in trace[::-1]])
    assert calls == [{"a": 12, "b": 19}, {"a": 8}]
