import pytest

from cann_ops_tilelang.integrations.transformers import _dsa_chunks


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(_dsa_chunks, "_TOKENS", 230)
