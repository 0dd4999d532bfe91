import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from cann_ops_tilelang.integrations.transformers._dsa import chunks, expanded


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_TOKENS", 230)


@pytest.fixture
def tiny_chunks(monkeypatch):
    """More than 60 tokens are then recomputed, and a dense chunk skips keys at both ends."""
    monkeypatch.setattr(chunks, "_TOKENS", 30)
    monkeypatch.setattr(expanded, "_KEY_TILE", 8)


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()
