"""Every op's time and memory, against this device's baselines."""

import pytest

from tests.baselines import benchmark_cases, check_against_baseline


@pytest.mark.benchmark
@pytest.mark.parametrize("case", benchmark_cases(), ids=lambda case: f"{case.op}-{case.name}")
def test_time_and_memory_have_not_regressed(case, pytestconfig):
    check_against_baseline(case, pytestconfig)
