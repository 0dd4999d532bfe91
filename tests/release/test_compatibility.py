"""The comparisons pass what is compatible, and nothing else."""

import pytest

from tests.release.compatibility import broken_fields, broken_flags, broken_signatures

FUNCTION = "(q, k, tile=(8, 8), *, topk=4, mode='auto')"
OP = "(Tensor q, SymInt size, *, SymInt topk=4) -> Tensor"


@pytest.mark.parametrize(
    ("was", "now"),
    [
        (FUNCTION, FUNCTION),
        (FUNCTION, "(q, k, tile=(8, 8), out=None, *, topk=4, mode='auto')"),
        (FUNCTION, "(q, k, tile=(8, 8), *, topk=4, sizes=(1, 2), mode='auto')"),
        ("()", "(*, dtype=None)"),
        (OP, "(Tensor q, SymInt size, Tensor? table=None, *, SymInt topk=4) -> Tensor"),
        (OP, "(Tensor q, SymInt? size, *, SymInt? topk=4, bool sort=True) -> Tensor"),
    ],
)
def test_a_compatible_signature_passes(was, now):
    assert broken_signatures({"f": was}, {"f": now, "new": "(x)"}) == []


BROKEN_SIGNATURES = {
    "removed": (FUNCTION, "(q, k, *, topk=4, mode='auto')"),
    "removed keyword": (FUNCTION, "(q, k, tile=(8, 8), *, topk=4)"),
    "renamed": (FUNCTION, "(q, key, tile=(8, 8), *, topk=4, mode='auto')"),
    "renamed keyword": (FUNCTION, "(q, k, tile=(8, 8), *, top_k=4, mode='auto')"),
    "reordered": (FUNCTION, "(k, q, tile=(8, 8), *, topk=4, mode='auto')"),
    "reordered keywords": (FUNCTION, "(q, k, tile=(8, 8), *, mode='auto', topk=4)"),
    "inserted": (FUNCTION, "(q, k, out=None, tile=(8, 8), *, topk=4, mode='auto')"),
    "new and required": (FUNCTION, "(q, k, tile=(8, 8), *, topk=4, mode='auto', scale)"),
    "now required": (FUNCTION, "(q, k, tile=(8, 8), *, topk, mode='auto')"),
    "another default": (FUNCTION, "(q, k, tile=(8, 16), *, topk=4, mode='auto')"),
    "now keyword-only": (FUNCTION, "(q, k, *, tile=(8, 8), topk=4, mode='auto')"),
    "now positional": (FUNCTION, "(q, k, tile=(8, 8), topk=4, *, mode='auto')"),
    "now positional-only": (FUNCTION, "(q, /, k, tile=(8, 8), *, topk=4, mode='auto')"),
    "not callable": ("()", ""),
    "op: new and required": (OP, "(Tensor q, SymInt size, bool x, *, SymInt topk=4) -> Tensor"),
    "op: another type": (OP, "(Tensor q, float size, *, SymInt topk=4) -> Tensor"),
    "op: mutates": (OP, "(Tensor(a0!) q, SymInt size, *, SymInt topk=4) -> Tensor"),
    "op: another result": (OP, "(Tensor q, SymInt size, *, SymInt topk=4) -> (Tensor, Tensor)"),
    "op: narrowed": ("(Tensor? q) -> Tensor", "(Tensor q) -> Tensor"),
}


@pytest.mark.parametrize("change", BROKEN_SIGNATURES)
def test_any_other_signature_fails(change):
    was, now = BROKEN_SIGNATURES[change]
    assert broken_signatures({"f": was}, {"f": now}) == [f"f{was} is now {now}"]


def test_a_removed_name_fails():
    assert broken_signatures({"Cache.lengths": ""}, {}) == ["Cache.lengths is now gone"]


TIER = {"nargs": None, "required": False, "default": "smoke", "choices": ["smoke", "stress"]}


def test_new_choices_flags_and_commands_pass():
    current = {
        "bench --tier": TIER | {"choices": ["smoke", "long", "stress"]},
        "bench --new": TIER,
        "new #1": TIER | {"required": True},
    }
    assert broken_flags({"bench --tier": TIER}, current) == []


@pytest.mark.parametrize(
    "current",
    [
        {"bench --level": TIER},
        {"bench --tier": TIER | {"choices": ["smoke"]}},
        {"bench --tier": TIER | {"default": "stress"}},
        {"bench --tier": TIER | {"nargs": 2}},
        {"bench --tier": TIER | {"required": True}},
        {"bench --tier": TIER, "bench #1": TIER | {"required": True}},
    ],
)
def test_any_other_change_to_a_command_fails(current):
    assert len(broken_flags({"bench --tier": TIER}, current)) == 1


REPORT = {"cases": [{"flops": 8, "time": {"median": 1.5}}]}


def test_new_fields_and_other_measurements_pass():
    current = {"cases": [{"flops": 8, "time": {"median": 2.5, "p99": 3.0}}], "new": 1}
    assert broken_fields(REPORT, current, varying=["time"]) == []


@pytest.mark.parametrize(
    ("cases", "problem"),
    [
        ([{"flops": 9, "time": {"median": 1.5}}], "$.cases.0.flops was 8, and is now 9"),
        ([{"flops": 8, "time": {"mean": 1.5}}], "$.cases.0.time.median is gone"),
        ([{"flops": 8, "time": {"median": "1.5"}}], "$.cases.0.time.median was 1.5"),
        ([], "$.cases was"),
    ],
)
def test_any_other_change_to_a_field_fails(cases, problem):
    (found,) = broken_fields(REPORT, {"cases": cases}, varying=["time"])
    assert found.startswith(problem)
