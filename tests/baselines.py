"""Compares a benchmark case with the committed figures for this device model."""

import json
import re
from pathlib import Path

import pytest

from cann_ops_tilelang._torch import devices
from cann_ops_tilelang.bench import cases, driver

FOLDER = Path(__file__).with_name("baseline_figures")


def benchmark_cases():
    """An accelerator runs the production and stress tiers, and a CPU the smoke tier."""
    on_cpu = devices.pick(None).type == "cpu"
    return [case for case in cases.load() if (case.tier == "smoke") == on_cpu]


def measure(case, device):
    result = driver.run_case(case, device, others=False)["fixed"]
    assert result["status"] == "ok"
    return {"time_us": result["latency_us"]["median"], "peak_bytes": result["peak_bytes"]}


def check_against_baseline(case, config):
    device = devices.pick(None)
    path = FOLDER / (re.sub(r"\W+", "_", devices.name(device)).lower() + ".jsonl")
    lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    baselines = {(line["op"], line["name"]): line for line in lines}
    now = {"op": case.op, "name": case.name, "shape": case.shape} | measure(case, device)

    if config.getoption("--benchmark-update-baselines"):
        baselines[case.op, case.name] = now
        path.write_text("".join(json.dumps(line) + "\n" for line in baselines.values()))
        return
    baseline = baselines.get((case.op, case.name))
    if baseline is None or not baseline["shape"].items() <= case.shape.items():
        pytest.skip(f"no baseline for {case.name!r} in {path.name}; it took {now['time_us']} µs")

    factor = 1 + config.getoption("--benchmark-regression-threshold")
    least_delta = config.getoption("--benchmark-min-delta-us")
    was, took = baseline["time_us"], now["time_us"]
    assert took <= max(was * factor, was + least_delta), f"time rose from {was} to {took} µs"
    was, held = baseline["peak_bytes"], now["peak_bytes"]
    assert was is None or held <= was * factor, f"peak memory rose from {was} to {held} bytes"
