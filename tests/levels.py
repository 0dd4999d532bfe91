"""How much to test: OPS_TILELANG_TEST_LEVEL is 0 (core), 1 (the default) or 2 (everything)."""

import os

import pytest

_VARIABLE = "OPS_TILELANG_TEST_LEVEL"


def level():
    value = os.environ.get(_VARIABLE, "1")
    if value not in ("0", "1", "2"):
        raise pytest.UsageError(f"{_VARIABLE} must be 0, 1 or 2, got {value!r}")
    return int(value)


def slow_on_cpu(*values):
    """A case that only a GPU runs below level 2."""
    return pytest.param(*values, marks=[] if level() == 2 else pytest.mark.large)


def slow_on_model(*values):
    """A case that the Ascend model runs only at level 2. Each kernel takes it seconds to build."""
    return pytest.param(*values, marks=pytest.mark.slow_on_model)


def up_to_level(*cases_by_level):
    """The cases of level 0, and of each further level up to the one in force."""
    return [case for cases in cases_by_level[: level() + 1] for case in cases]
