import pytest

from cann_ops_tilelang.integrations.transformers._dsa import chunks


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_TOKENS", 230)
