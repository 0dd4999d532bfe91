"""The serving example runs, and its check notices what goes wrong in an engine."""

import re
import runpy

import pytest
import torch

from examples import paged_serving


@pytest.mark.parametrize(
    "flags",
    [[], pytest.param(["--ascend-model"], marks=[pytest.mark.ascend, pytest.mark.slow_on_model])],
    ids=["best", "model"],
)
def test_the_example_reuses_pages_and_passes_its_check(capsys, monkeypatch, flags):
    monkeypatch.setattr("sys.argv", [paged_serving.__file__, *flags])
    runpy.run_path(paged_serving.__file__, run_name="__main__")
    text = capsys.readouterr().out.replace(",", "")
    used, pool = map(int, re.search(r"took (\d+) pages from a pool of (\d+)", text).groups())
    assert used > pool
    assert re.search(r"prefill: .+ tokens/s\ndecoding: .+ tokens/s\npicks within .+%\n", text)


def keep_a_reused_page(slots, written):
    return slots.where((slots // 64 != 0) | ~written[slots], -1)


def swap_two_slots(slots, written):
    return slots.where(slots // 2 != 5, slots ^ 1)


@pytest.mark.parametrize(
    ("writer", "fault", "message"),
    [
        ("store_index_keys", keep_a_reused_page, "beats a pick"),
        ("store_index_keys", swap_two_slots, "beats a pick"),
        ("store_mla_kv", keep_a_reused_page, "an output is off"),
        ("store_mla_kv", swap_two_slots, "an output is off"),
    ],
)
def test_the_check_notices_a_faulty_writer(monkeypatch, writer, fault, message):
    store = getattr(paged_serving, writer)
    written = torch.zeros(paged_serving.SMALL.pages * 64, dtype=torch.bool)

    def faulty(*arguments):
        *others, slots = arguments
        store(*others, fault(slots, written))
        written[slots[slots >= 0]] = True

    monkeypatch.setattr(paged_serving, writer, faulty)
    with pytest.raises(AssertionError, match=message):
        paged_serving.main(paged_serving.SMALL, torch.device("cpu"))


def test_the_check_notices_positions_in_place_of_slots(monkeypatch):
    pick = paged_serving.hisa_indexer_paged
    monkeypatch.setattr(
        paged_serving, "hisa_indexer_paged", lambda *step, slots, **others: pick(*step, **others)
    )
    with pytest.raises(AssertionError, match="lacks some of its picks"):
        paged_serving.main(paged_serving.SMALL, torch.device("cpu"))
