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

    def faulty(*arguments, **keywords):
        *others, slots = arguments
        store(*others, fault(slots, written), **keywords)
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


@pytest.mark.parametrize(
    ("pages", "length", "prompt", "message"),
    [
        (3, 193, 100, "must fit the pool, which holds 192 tokens, got one of 193"),
        (12, 321, 100, "must fit the block table, which holds 320 tokens, got one of 321"),
        (12, 50, 50, "must have a prompt and a reply"),
    ],
)
def test_a_request_that_cannot_be_served_is_refused(pages, length, prompt, message):
    sizes = paged_serving.SMALL._replace(pages=pages)
    engine = paged_serving.Engine(paged_serving.Layer(sizes, torch.device("cpu")), sizes)
    x = torch.ones(length, sizes.hidden, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=message):
        engine.serve([paged_serving.Request(x[:9], 5), paged_serving.Request(x, prompt)])
    assert not engine.steps
