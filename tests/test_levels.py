import pytest

from tests.levels import up_to_level


@pytest.mark.parametrize(("value", "cases"), [("0", "a"), ("1", "ab"), ("2", "abc"), (None, "ab")])
def test_each_level_adds_to_the_one_below(monkeypatch, value, cases):
    monkeypatch.delenv("OPS_TILELANG_TEST_LEVEL", raising=False)
    if value:
        monkeypatch.setenv("OPS_TILELANG_TEST_LEVEL", value)
    assert up_to_level("a", "b", "c") == list(cases)


@pytest.mark.parametrize("value", ["3", "", "full"])
def test_another_level_is_an_error(monkeypatch, value):
    monkeypatch.setenv("OPS_TILELANG_TEST_LEVEL", value)
    with pytest.raises(pytest.UsageError, match=f"must be 0, 1 or 2, got '{value}'"):
        up_to_level("a")
