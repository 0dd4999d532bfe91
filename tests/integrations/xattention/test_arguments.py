"""What `enable_xattention` refuses."""

import math
import re

import pytest
import torch
from transformers import AutoConfig, AutoModel

from cann_ops_tilelang.integrations.transformers import enable_xattention
from tests.integrations.models import batch, build


def encoder(family, **settings):
    return AutoModel.from_config(AutoConfig.for_model(family, vocab_size=9, **settings))


SMALL_V4 = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


SMALL_V4 |= {"q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "index_n_heads": 2}


REFUSED_MODELS = {
    "needs a causal decoder, got BertModel": lambda: encoder(
        "bert", hidden_size=64, num_attention_heads=2, num_hidden_layers=1
    ),
    "needs a causal decoder, got BartModel": lambda: encoder(
        "bart", d_model=64, encoder_layers=1, decoder_layers=1
    ),
    "needs a causal decoder, got LlamaForCausalLM": lambda: build("llama", is_causal=False),
    "through transformers' AttentionInterface, got BloomModel": lambda: encoder("bloom"),
    "has an indexer of its own (enable_dsa serves": lambda: build("deepseek_v32"),
    "got DeepseekV4ForCausalLM, which has an indexer": lambda: build(
        "deepseek_v4", layer_types=["compressed_sparse_attention"] * 2, **SMALL_V4
    ),
}


@pytest.mark.parametrize("message", REFUSED_MODELS)
def test_a_model_is_refused_at_the_call_and_left_alone(message):
    model = REFUSED_MODELS[message]()
    config, attention = model.config, model.config._attn_implementation
    with pytest.raises(ValueError, match=re.escape(message)):
        enable_xattention(model)
    assert model.config is config
    assert config._attn_implementation == attention


BAD_ARGUMENTS = {
    "threshold must be from 0 to 1, got 90": {"threshold": 90},
    "threshold must be from 0 to 1, got nan": {"threshold": torch.full((4,), math.nan)},
    "threshold must have shape [], [1] or [H] = [4], got [2]": {"threshold": [1, 1]},
    "give [layers, 1] or [layers, H], with 2 layers": {"threshold": [1, 1]},
    "a threshold for each layer must have 2 rows, got 3": {"threshold": torch.ones(3, 4)},
    "threshold must have shape [], [1] or [H] = [4], got [3]": {"threshold": [[1], [1, 1, 1]]},
    "block_size must be 64 or 128, got 32": {"block_size": 32},
    "stride must be an int, got float": {"stride": 8.0},
    "model must be Module, got str": {"model": "llama"},
    "model.config must be PreTrainedConfig, got NoneType": {"model": torch.nn.Linear(1, 1)},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_a_bad_argument_is_named(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        enable_xattention(**{"model": build("llama")} | BAD_ARGUMENTS[message])


def test_the_attentions_weights_are_refused():
    with pytest.raises(ValueError, match="output_attentions must be False"):
        enable_xattention(build("llama"))(batch(lengths=(200,))[0], output_attentions=True)


def test_a_model_that_works_on_its_mask_is_refused():
    with pytest.raises(ValueError, match="leaves its mask to the attention"):
        enable_xattention(build("doge"))(batch()[0])


def test_dropout_and_training_are_refused():
    model, (ids, _) = enable_xattention(build("llama", attention_dropout=0.1)), batch()
    with pytest.raises(NotImplementedError, match="forward only"):
        model(ids, labels=ids).loss.backward()
    with pytest.raises(ValueError, match=r"dropout must be 0 after enable_xattention, got 0\.1"):
        model.train()(ids)


def test_a_dtype_without_kernels_is_refused(device):
    dtype = torch.float32 if device == "cuda" else torch.float64
    with pytest.raises(ValueError, match=f"needs a model or an autocast in .*, got {dtype}"):
        enable_xattention(build("llama", device).to(dtype))(batch(device)[0])
