"""What `enable_dsa` refuses."""

import functools
import re

import pytest

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.models import batch, build


def subclassed():
    model = build("deepseek_v32")
    layer = model.model.layers[1].self_attn
    layer.__class__ = type("Mine", (type(layer),), {})
    return model


dsa = functools.partial(build, "deepseek_v32")


REFUSALS = {
    ", got LlamaForCausalLM": (lambda: build("llama"), {}),
    "index_n_heads must be from 1 to 64, got 65": (lambda: dsa(index_n_heads=65), {}),
    "index_head_dim must be 32, 64 or 128, got 48": (lambda: dsa(index_head_dim=48), {}),
    "index_topk must be from 1 to 8192, got 9000": (lambda: dsa(index_topk=9000), {}),
    "in bfloat16, float16 or float32, got torch.float64": (lambda: dsa().double(), {}),
    "got a Mine that was subclassed or patched": (subclassed, {}),
    "block_topk must be from 2 to 256": (dsa, {"block_topk": 257}),
    "k_block_size must be 32, 64, 128 or 256, got 100": (dsa, {"k_block_size": 100}),
    "candidate_topk must be from 512 to 16384": (dsa, {"candidate_topk": 511}),
    "block_topk must be None beside candidate_topk": (
        dsa,
        {"block_topk": 8, "candidate_topk": 512},
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_model_or_setting_is_refused_at_the_call_and_nothing_changes(message):
    make, settings = REFUSALS[message]
    model = make()
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=re.escape(message)):
        enable_dsa(model, **settings)
    assert [type(module) for module in model.modules()] == classes


def test_the_attentions_weights_and_dropout_are_refused():
    model, (ids, _) = enable_dsa(dsa(attention_dropout=0.1)), batch(lengths=(20,))
    with pytest.raises(ValueError, match="output_attentions must be False after enable_dsa"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match=r"dropout must be 0 after enable_dsa, got 0\.1"):
        model.train()(ids)


@pytest.mark.cuda
def test_a_gpu_refuses_fp32_and_other_widths(device):
    with pytest.raises(
        ValueError, match="on an accelerator, kv_lora_rank must be from 1 to 512, got 520"
    ):
        enable_dsa(dsa(device, kv_lora_rank=520))
    with pytest.raises(ValueError, match=r"autocast in torch\.bfloat16 or .*, got torch\.float32"):
        enable_dsa(dsa(device).float())(batch(device)[0])
