"""Which GPUs are served, and with the kernels of which architecture."""

from types import SimpleNamespace

import pytest
import torch

from cann_ops_tilelang._cuda import ADA, AMPERE, HOPPER, gpu


@pytest.fixture
def gpu_with(monkeypatch):
    def pretend(major, minor):
        card = SimpleNamespace(major=major, minor=minor, name="Card", multi_processor_count=7)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        return gpu._gpu.__wrapped__(0)

    return pretend


@pytest.mark.parametrize(
    ("capability", "arch"),
    [((8, 0), AMPERE), ((8, 6), "sm_86"), ((8, 9), ADA), ((9, 0), HOPPER), ((12, 0), "sm_120a")],
)
def test_the_architecture_follows_the_gpu(gpu_with, capability, arch):
    found = gpu_with(*capability)
    assert (found.arch, found.sms) == (arch, 7)


def test_a_gpu_without_the_tensor_cores_is_refused(gpu_with):
    with pytest.raises(RuntimeError, match=r"BF16 tensor cores .* got Card \(7.5\)"):
        gpu_with(7, 5)


@pytest.mark.cuda
def test_the_driver_says_how_many_clusters_fit(device):
    found = gpu.gpu_of(torch.empty(0, device=device))
    if found.arch != HOPPER:
        pytest.skip("needs Hopper")
    # Two CTAs fit in any GPC, and the counts would be 0 if a call to the driver failed.
    assert found.sms // 4 < found.resident_clusters(2) <= found.sms // 2
    assert found.resident_clusters(16) <= found.sms // 16
    assert found.resident_clusters(64) == 0
