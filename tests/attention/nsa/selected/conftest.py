"""The tests here run on each schedule."""

import pytest

from tests.attention.nsa.inputs import (
    SCHEDULES,
)


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    return request.param
