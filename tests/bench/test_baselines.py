import json
from types import SimpleNamespace

import pytest

from cann_ops_tilelang.bench import cases
from tests import baselines

CASE, OTHER_CASE = cases.load()[:2]


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "FOLDER", tmp_path)

    def check(time_us, peak_bytes=1000, case=CASE, update=False):
        figures = {"time_us": time_us, "peak_bytes": peak_bytes}
        monkeypatch.setattr(baselines, "measure", lambda case, device: figures)
        options = {
            "--benchmark-regression-threshold": 0.10,
            "--benchmark-min-delta-us": 1.0,
            "--benchmark-update-baselines": update,
        }
        baselines.check_against_baseline(case, SimpleNamespace(getoption=options.get))

    return check


@pytest.mark.parametrize(
    ("was", "within_one_limit", "beyond_both"),
    [(100, 109, 111), (2, 2.9, 3.1)],
    ids=["only the microseconds are exceeded", "only the share is exceeded"],
)
def test_a_regression_must_exceed_both_limits(check, was, within_one_limit, beyond_both):
    check(was, update=True)
    check(was / 2)
    check(within_one_limit)
    with pytest.raises(AssertionError, match=f"time rose from {was} to {beyond_both}"):
        check(beyond_both)


def test_more_memory_is_a_regression(check):
    check(100, update=True)
    check(100, peak_bytes=1090)
    with pytest.raises(AssertionError, match="peak memory rose from 1000 to 1110"):
        check(100, peak_bytes=1110)


def test_a_missing_baseline_is_reported_and_does_not_fail(check):
    with pytest.raises(pytest.skip.Exception, match=f"no baseline for '{CASE.name}'"):
        check(100)


def test_an_update_rewrites_its_own_line_only(check, tmp_path):
    check(100, update=True)
    check(7, case=OTHER_CASE, update=True)
    check(500, update=True)
    (path,) = tmp_path.iterdir()
    assert [json.loads(line)["time_us"] for line in path.read_text().splitlines()] == [500, 7]


def test_every_accelerator_case_has_a_committed_baseline():
    lines = [line for path in baselines.FOLDER.iterdir() for line in path.read_text().splitlines()]
    recorded = {(line["op"], line["name"]) for line in map(json.loads, lines)}
    assert recorded == {(case.op, case.name) for case in cases.load() if case.tier != "smoke"}
