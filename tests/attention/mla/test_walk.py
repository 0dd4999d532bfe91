"""The forward kernel's walk over two lists: its splits, its work items, and empty tiles."""

import pytest
import torch

from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang.attention.mla.cuda import plan
from tests.attention.mla import oracle
from tests.attention.mla.inputs import Random, draw, same_bits

pytestmark = pytest.mark.cuda

EACH_FORM = pytest.mark.parametrize("form", ["v4+extra", "paged+extra"])


def with_lengths(device, tokens, heads, first, second, form):
    case = draw(device, tokens, heads, 2 * max(first, second), form)
    return case.but(indices=case.indices[:, :first], extra_indices=case.extra_indices[:, :second])


@pytest.fixture
def force(monkeypatch):
    """Sets the number of splits, whatever the plan would choose."""

    def use(splits):
        monkeypatch.setattr(plan, "best_splits", lambda *_: splits)
        plan.forward.cache_clear()

    yield use
    plan.forward.cache_clear()


@EACH_FORM
@pytest.mark.parametrize("splits", [1, 2, 3, 5, 11])
def test_splits_take_tiles_of_both_lists(device, form, splits, force):
    force(splits)
    for tokens in (3, 60):
        case = with_lengths(device, tokens, 64, 130, 450, form)
        oracle.check(case, *case.run())


@EACH_FORM
@pytest.mark.parametrize("splits", [1, 3])
def test_runs_of_empty_tiles_anywhere_in_either_list(device, form, splits, force):
    """A search reads 16 tiles in a round, so some runs end just before that, at it, and after."""
    force(splits)
    runs = [0, 1, 15, 16, 17, 32, 47, 48, 49, 63]
    case = with_lengths(device, 3 * len(runs), 64, 4096, 4096, form)
    slots = case.indices[0].clone(), case.extra_indices[0].clone()
    for indices, full in zip((case.indices, case.extra_indices), slots, strict=True):
        indices.fill_(-1)
        for query, empty_tiles in enumerate(runs * 3):
            # A single key ends the run, and may be anywhere in its tile.
            indices[query, empty_tiles * 64 + query * 11 % 64] = full[query]
    case.indices[: len(runs)] = -1
    case.extra_indices[-len(runs) :] = -1
    oracle.check(case, *case.run())


@EACH_FORM
@pytest.mark.parametrize("heads", [24, 64, 100, 128])
def test_the_bits_do_not_depend_on_the_groups_or_the_ctas(device, form, heads, force, monkeypatch):
    """One CTA takes every work item in turn, or each group of 16 heads has its own."""
    force(1)
    case = with_lengths(device, 14, heads, 70, 200, form)
    case.extra_indices[Random(device).uniform(14) < 0.3] = -1
    results = []
    for sms in (1, 5, 1000):
        monkeypatch.setattr(gpu_of(case.q), "sms", sms)
        results.append(case.run())
    oracle.check(case, *results[0])
    for out, lse in results[1:]:
        assert same_bits(out, results[0][0])
        assert torch.equal(lse, results[0][1])
