"""An output file is replaced whole, or not at all."""

import contextlib
import json
import os
import resource
from pathlib import Path

import pytest
import torch

from cann_ops_tilelang.cli import main
from examples import smollm2_inputs

CASE = {"op": "mhc_post", "tier": "smoke", "name": "tiny", "shape": {"tokens": 1, "channels": 8}}
TRAFFIC = "traffic b1_m2_n3_k4 --format csv --output"
COMMANDS = [
    f"{TRAFFIC} out.csv",
    "bench --device cpu --cases cases.json --output out.json",
    "bench --device cpu --cases cases.json --plot out.png",
    "xattn-check --device cpu layer.pt --plot out.SVG",
]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cases.json").write_text(json.dumps({"format_version": 1, "cases": [CASE]}))
    torch.save(dict.fromkeys("QK", torch.ones(1, 1, 128, 64)), "layer.pt")


@contextlib.contextmanager
def full_disk():
    """A write fails after a file's first 100 bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(capsys, command):
    assert main(command.split()) == 0
    before = files()
    with full_disk():
        status = main(command.split())
    assert (status, files()) == (1, before)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"cannot write {command.split()[-1]}: File too large")


def test_the_example_keeps_the_old_file_when_it_is_interrupted(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    states = torch.ones(4, 3, 64), torch.ones(4, 64)
    monkeypatch.setattr(smollm2_inputs, "queries_and_keys", lambda *_: states)
    monkeypatch.setattr("sys.argv", ["smollm2_inputs.py", "out.pt"])
    smollm2_inputs.main()
    assert torch.load("out.pt")["k"].shape == (4, 64)
    before = files()
    monkeypatch.setattr(torch.serialization, "location_tag", interrupt)
    with pytest.raises(KeyboardInterrupt):
        smollm2_inputs.main()
    assert files() == before


def test_a_link_is_followed_and_permissions_are_kept():
    target, link = Path("private.csv"), Path("link.csv")
    target.touch(mode=0o600)
    link.symlink_to(target)
    assert main([*TRAFFIC.split(), str(link)]) == 0
    assert link.is_symlink()
    assert target.read_text().startswith("case,batch")
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_new_file_gets_the_usual_permissions():
    assert main([*TRAFFIC.split(), "out.csv"]) == 0
    assert Path("out.csv").stat().st_mode == Path("cases.json").stat().st_mode


def test_a_pipe_is_written_to():
    reading, writing = os.pipe()
    with open(reading) as pipe:
        with open(writing, "w"):
            assert main([*TRAFFIC.split(), f"/dev/fd/{writing}"]) == 0
        assert pipe.read().startswith("case,batch")
