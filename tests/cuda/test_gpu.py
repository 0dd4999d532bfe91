"""Which GPUs are served, and with the kernels of which architecture."""

from types import SimpleNamespace

import pytest
import torch

from cann_ops_tilelang._cuda import ADA, HOPPER, gpu


@pytest.fixture
def gpu_with(monkeypatch):
    def pretend(major, minor, tensor_cores):
        card = SimpleNamespace(major=major, minor=minor, name="Card", multi_processor_count=7)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        return gpu._gpu.__wrapped__(0, tensor_cores)

    return pretend


@pytest.mark.parametrize(
    ("capability", "arch"), [((8, 9), ADA), ((9, 0), HOPPER), ((12, 0), "sm_120a")]
)
def test_the_architecture_follows_the_gpu(gpu_with, capability, arch):
    found = gpu_with(*capability, "FP8")
    assert (found.arch, found.sms) == (arch, 7)


@pytest.mark.parametrize(("major", "minor", "kind"), [(8, 0, "FP8"), (7, 5, "BF16")])
def test_a_gpu_without_the_tensor_cores_is_refused(gpu_with, major, minor, kind):
    with pytest.raises(RuntimeError, match=rf"{kind} tensor cores .* got Card \({major}.{minor}\)"):
        gpu_with(major, minor, kind)
