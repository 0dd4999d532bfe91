"""A connection or a norm that someone watches, wraps or offloads is called as a module."""

import pytest
import torch
from torch import nn

from cann_ops_tilelang.integrations.transformers import enable_mhc
from tests.integrations.mhc.inputs import LENGTHS, pair, stock_model
from tests.integrations.models import Watch, assert_matches, batch, logits

PARTS = ("attn_hc", "input_layernorm", "ffn_hc", "post_attention_layernorm")


def run(model):
    return logits(model, *batch(lengths=LENGTHS))


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("family", ["deepseek_v4", "hy_v4"])
def test_a_hook_sees_what_the_stock_code_shows_it(family, part):
    def seen(model):
        calls = []
        module = model.model.layers[1].get_submodule(part)
        module.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output)))
        return run(model), calls

    assert_matches(seen, *pair(family))


def test_a_global_hook_sees_every_module():
    def seen(model):
        names = []
        hook = nn.modules.module.register_module_forward_pre_hook
        with hook(lambda module, _: names.append(type(module).__name__)):
            run(model)
        return [name for name in names if "Unweighted" not in name]

    ours, stock = pair()
    assert seen(ours) == seen(stock)


@pytest.mark.parametrize("change", ["replaced", "patched", "another eps"])
def test_a_changed_norm_takes_effect(change):
    ours, stock = pair()
    for model in (ours, stock):
        layer = model.model.layers[0]
        if change == "replaced":
            layer.input_layernorm = nn.LayerNorm(64)
        elif change == "patched":
            layer.post_attention_layernorm.forward = torch.tanh
        else:
            layer.input_layernorm.variance_epsilon = 1.0
    assert_matches(run, ours, stock)


@pytest.mark.parametrize("offload_first", [False, True])
def test_offloaded_weights(offload_first):
    accelerate = pytest.importorskip("accelerate")
    ours, stock = stock_model(), stock_model()
    steps = enable_mhc, lambda model: accelerate.cpu_offload(model, torch.device("cpu"))
    for step in reversed(steps) if offload_first else steps:
        step(ours)
    assert ours.model.layers[0].attn_hc.fn.is_meta
    with Watch() as watch:
        assert_matches(run, ours, stock)
    assert [len(calls) for calls in watch.calls.values()] == [5, 4]


def test_a_device_map_without_offloading_stays_fused():
    hooks = pytest.importorskip("accelerate.hooks")
    ours, stock = stock_model(), stock_model()
    hooks.attach_align_device_hook(ours, torch.device("cpu"))
    with Watch() as watch:
        assert_matches(run, enable_mhc(ours), stock)
    assert [len(calls) for calls in watch.calls.values()] == [3, 2, 2]


def test_pefts_copy_of_a_module_is_the_one_that_runs():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_a_proj"], modules_to_save=list(PARTS[:2]))
    ours, stock = (peft.get_peft_model(model, config).get_base_model() for model in pair())
    for model in (ours, stock):
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter.data *= 0.5
    assert_matches(run, ours, stock)
