"""Adapters and hooks on the modules of DeepSeek-V4's layer."""

import copy

import peft
import pytest
import torch

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.deepseek_v4.inputs import CSA, LENGTHS, pair, stock_model
from tests.integrations.dsa.inputs import lora
from tests.integrations.models import assert_matches, batch, logits

pytestmark = pytest.mark.usefixtures("short_chunks")


def test_adapters_on_every_projection():
    config = lora("q_a_proj", "q_b_proj", "kv_proj", "gate_proj", "weights_proj", "o_b_proj")
    stock = peft.get_peft_model(stock_model(layer_types=[CSA]), config).eval()
    for name, parameter in stock.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    inputs = batch(lengths=LENGTHS)
    assert_matches(lambda model: logits(model, *inputs), enable_dsa(copy.deepcopy(stock)), stock)


@pytest.mark.parametrize(
    "name",
    [
        "q_b_proj",
        "q_b_norm",
        "kv_norm",
        "o_a_proj",
        "o_b_proj",
        "compressor.gate_proj",
        "compressor.kv_norm",
    ],
)
def test_a_hook_sees_the_stock_call_and_its_result_counts(name):
    (ids, _), calls = batch(lengths=(70,) * 4), []

    def hook(_, arguments, result):
        calls.append((arguments[0], result))
        return result.flip(-1)

    models = pair(layer_types=[CSA])
    for model in models:
        model.model.layers[0].self_attn.get_submodule(name).register_forward_hook(hook)
    assert_matches(lambda model: logits(model, ids, torch.ones_like(ids)), *models)
    mine, theirs = calls
    torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-4)
