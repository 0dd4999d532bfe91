"""Launching by name, and the check of every launch when its kernel is loaded."""

import importlib
import re

import pytest

from cann_ops_tilelang._jit.launch import EntryPoint, launches_in
from cann_ops_tilelang._jit.loader import Loader
from cann_ops_tilelang._jit.programs import PACKAGE


class Echo(Loader):
    """Its one kernel returns its arguments in the order in which they reach it."""

    def entry_points(self, listing, settings):
        return {"scale": EntryPoint(lambda *values: values, ("out", "rows", "factor"))}


@pytest.fixture
def load_beside(tmp_path, monkeypatch):
    def load(launch):
        (tmp_path / f"{tmp_path.name}.py").write_text("def listing(): ...")
        (tmp_path / "launcher.py").write_text(f"def never_called(self, kernels):\n    {launch}")
        monkeypatch.syspath_prepend(tmp_path)
        return Echo().load(importlib.import_module(tmp_path.name).listing)

    return load


def test_names_are_put_in_the_order_of_the_program(load_beside):
    kernels = load_beside("kernels.scale(factor=1, out=2, rows=3)")
    assert kernels.scale(factor="f", out="o", rows="r") == ("o", "r", "f")
    with pytest.raises(TypeError, match=r"scale\(\) takes 0 positional arguments"):
        kernels.scale("o", "r", "f")


@pytest.mark.parametrize(
    ("launch", "fault"),
    [
        ("kernels.scale(out=1, count=2, factor=3)", "passes the unknown count"),
        ("self.kernels.scale(out=1, factor=3)", "lacks rows"),
        ("self._kernels.scale(out=1, factor=3)", "lacks rows"),
        ("kernels.scale(1, rows=2, factor=3)", "passes values without their names"),
        ("kernels.scale(*self, factor=3)", "passes values without their names"),
        ("kernels.scale(**self)", "passes values without their names"),
    ],
)
def test_a_bad_launch_fails_at_load_though_it_never_runs(load_beside, launch, fault):
    message = f"launcher.py:2: the launch of scale {fault}; it takes out, rows, factor"
    with pytest.raises(TypeError, match=re.escape(message)):
        load_beside(launch)


def test_every_launch_stands_beside_a_list_and_so_is_checked():
    folders = {path.parent for path in PACKAGE.rglob("*.py")} - {PACKAGE / "_jit"}
    launching = {folder for folder in folders if launches_in(folder)}
    assert launching == {folder for folder in folders if (folder / "programs.py").exists()}
