"""The indexer's time and memory, against this device's baselines."""

import pytest

from tests.baselines import benchmark_cases, check_against_baseline


@pytest.mark.benchmark
@pytest.mark.parametrize("case", benchmark_cases("hisa_indexer"), ids=lambda case: case.name)
def test_benchmark(case, pytestconfig):
    check_against_baseline(case, pytestconfig)
