"""Launching on an NPU. Most of it is in `host_path.py`, which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cann_ops_tilelang._ascend import chip
from tests.ascend import mock

pytestmark = pytest.mark.ascend


def test_the_launchers_on_a_mock_driver(tmp_path, pytestconfig):
    variables = os.environ | mock.install(tmp_path, compute=False) | {"PYTEST_ADDOPTS": ""}
    tests = Path(__file__).with_name("host_path.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", tests]
    assert subprocess.call(command, env=variables, cwd=pytestconfig.rootpath) == 0


@pytest.mark.parametrize(("name", "target"), [("auto", "ascend"), ("pto", "pto")])
def test_the_environment_chooses_the_target(monkeypatch, name, target):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", name)
    assert chip.target() == target


def test_cpu_tensors_need_the_model():
    with pytest.raises(RuntimeError, match="need tensors on an npu device of torch_npu, got cpu"):
        chip.chip_of(torch.device("cpu"))
