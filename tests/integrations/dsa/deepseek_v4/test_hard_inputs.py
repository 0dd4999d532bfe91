"""Inputs that have broken other implementations of DeepSeek-V4, at its real ratios and window."""

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests.integrations.dsa.deepseek_v4.inputs import CSA, HCA, pair
from tests.integrations.models import assert_generates_alike, assert_matches, batch, logits

REAL = {"layer_types": [CSA, HCA], "compress_rates": {CSA: 4, HCA: 128}, "sliding_window": 128}


def test_prompts_that_end_around_a_groups_end(device):
    prompts = [batch(device, (length,)) for length in (1, 3, 4, 5, 127, 128, 129)]
    assert_matches(
        lambda model: torch.cat([logits(model, *prompt) for prompt in prompts]),
        *pair(device, **REAL),
    )


def test_a_prefill_equals_single_tokens_and_chunks_that_end_inside_a_group(device):
    """The second row's padding is no multiple of either ratio."""
    (ours, stock), inputs = pair(device, **REAL), batch(device, (140, 133))
    chunks = [1] * 5 + [2, 7, 111] + [1] * 11 + [4]
    assert_matches(lambda x: logits(x, *inputs, chunks if x is ours else None), ours, stock)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_drafts_that_pass_a_groups_end_and_are_rejected_leave_nothing(device, static):
    (ours, stock), (ids, mask) = pair(device, **REAL), batch(device, (140, 139))

    @torch.no_grad()
    def run(model):
        if model is not ours:
            return model(ids, mask).logits[:, 126:].float()
        cache = StaticCache(model.config, 150) if static else DynamicCache(config=model.config)
        model(ids[:, :125], mask[:, :125], cache=cache)
        cache.activate_past_recording()
        model(torch.cat((ids[:, 125:126], ids[:, 10:18]), 1), mask[:, :134], cache=cache)
        cache.crop(-8)
        return model(ids[:, 126:], mask, cache=cache).logits.float()

    assert_matches(run, ours, stock)


def test_generation_with_drafts_matches():
    assert_generates_alike(*pair(**REAL), *batch(lengths=(125,)), prompt_lookup_num_tokens=5)
