import hypothesis
import pytest

from tests.backends import backends
from tests.levels import level

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    # The `backend` fixture holds no state that one example could leave for the next.
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    return f"test level: {level()}"


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends(), indirect=True)


@pytest.fixture
def backend(request):
    with request.param.context():
        yield request.param
