import pytest

from cann_ops_tilelang.integrations.transformers._dsa import chunks


@pytest.fixture
def short_chunks(monkeypatch):
    """More than 200 tokens are then cut into chunks."""
    monkeypatch.setattr(chunks, "_TOKENS", 100)
