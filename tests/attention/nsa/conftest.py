import pytest

from cann_ops_tilelang.attention.nsa.cuda import plan, selected_launcher


@pytest.fixture
def small_chunks(monkeypatch):
    """Plans are made afresh, for one head and a few hundred tokens at a time."""
    from cann_ops_tilelang.attention.nsa.cuda import launcher

    limits = plan.Limits(workspace_bytes=0, least_chunk_bytes=2**19, chunk_tokens=300)
    monkeypatch.setattr(plan.Limits, "in_place_of", lambda *_: limits)
    monkeypatch.setattr(launcher, "_LIMITS", limits)
    monkeypatch.setattr(launcher, "plan_branch", selected_launcher.plan_branch.__wrapped__)
