import importlib

import pytest
import torch

from tests.backends import on_ascend


@pytest.fixture
def device(backend):
    """These ops have Ascend kernels too."""
    yield backend.device
    # Test processes share the GPU.
    torch.cuda.empty_cache()


@pytest.fixture
def addresses(device, monkeypatch):
    """Those of all the tensors that each call of a back end gets."""
    name = "cuda.launcher" if device == "cuda" else "reference"
    name = "ascend.launcher" if on_ascend(torch.empty(0, device=device)) else name
    module, calls = importlib.import_module(f"cann_ops_tilelang.attention.mla.{name}"), []

    def spy_on(function):
        def spy(*args):
            calls.append({arg.data_ptr() for arg in args if isinstance(arg, torch.Tensor)})
            function(*args)

        return spy

    for name in ("store_mla_kv", "sparse_mla_forward", "sparse_mla_into"):
        monkeypatch.setattr(module, name, spy_on(getattr(module, name)))
    return calls
