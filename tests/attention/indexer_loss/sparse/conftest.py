import pytest


@pytest.fixture
def device(backend):
    """This op has Ascend kernels too."""
    return backend.device
