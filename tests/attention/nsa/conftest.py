import pytest

from cann_ops_tilelang.attention.nsa.selected.cuda import branch, plan


@pytest.fixture
def small_chunks(monkeypatch):
    """Plans are made afresh, for one head and a few hundred tokens at a time."""
    limits = plan.Limits(workspace_bytes=0, least_chunk_bytes=2**19, chunk_tokens=300)
    monkeypatch.setattr(plan.Limits, "in_place_of", lambda *_: limits)
    monkeypatch.setattr(branch, "_LIMITS", limits)
    monkeypatch.setattr(branch, "_plan", branch._plan.__wrapped__)
