import pytest
import torch


@pytest.fixture
def device(backend):
    """The forward pass has Ascend kernels too. Tests of the other are marked `no_ascend`."""
    yield backend.device
    # Test processes share the GPU.
    torch.cuda.empty_cache()
