"""Files that 0.1.0 read or wrote keep their meaning. That release wrote every result here."""

import csv
import json
from pathlib import Path

import pytest
import torch

from cann_ops_tilelang import NativeSparseAttention
from cann_ops_tilelang.cli import main
from tests.release.compatibility import broken_fields

FILES = Path(__file__).with_name("v0_1_0")


def test_a_layers_state_dict_gives_its_output():
    saved = torch.load(FILES / "layer_v1.pt", weights_only=True)
    layer = NativeSparseAttention(**saved["arguments"])
    layer.load_state_dict(saved["state_dict"])
    torch.testing.assert_close(layer(saved["x"], saved["cu_seqlens"]), saved["out"])


def test_a_benchmark_manifest_gives_every_field_of_its_results(tmp_path):
    manifest, output = FILES / "bench_manifest_v1.json", tmp_path / "results.json"
    assert main(["bench", "--device=cpu", f"--cases={manifest}", f"--output={output}"]) == 0
    released = json.loads((FILES / "bench_results_v1.json").read_bytes())
    measured = "environment", "latency_us", "tflops", "gb_per_s"
    assert broken_fields(released, json.loads(output.read_bytes()), measured) == []


@pytest.mark.parametrize(
    ("name", "read"), [("traffic_plans.json", json.load), ("traffic_plans.csv", csv.DictReader)]
)
@pytest.mark.parametrize("cases", ["traffic_cases.csv", "traffic_plans.csv"])
def test_traffic_cases_give_their_plans(tmp_path, cases, name, read):
    assert main(["traffic", f"--cases={FILES / cases}", f"--output={tmp_path / name}"]) == 0
    with (FILES / name).open() as released, (tmp_path / name).open() as current:
        assert broken_fields(list(read(released)), list(read(current))) == []
