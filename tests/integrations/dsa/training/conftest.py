import pytest

from cann_ops_tilelang.integrations.transformers._dsa import chunks, expanded


@pytest.fixture
def tiny_chunks(monkeypatch):
    """More than 60 tokens are then recomputed, and a dense chunk skips keys at both ends."""
    monkeypatch.setattr(chunks, "_TOKENS", 30)
    monkeypatch.setattr(expanded, "_KEY_TILE", 8)
