"""What the plugin refuses or changes at start-up, and that it is inert unless chosen."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.integrations.vllm import checkpoints
from tests.integrations.vllm.checks import on_cpu
from tests.integrations.vllm.inputs import options, prompt, settings

pytestmark = on_cpu

OURS = options("cpu", portable=True)
OTHER = OURS | {"attention_backend": "TRITON_ATTN"}


@pytest.fixture(scope="module")
def dsa(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("dsa"), "deepseek_v32", "cpu").path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path, sizes = tmp_path_factory.mktemp("llama"), {"hidden_size": 64, "intermediate_size": 64}
    config = AutoConfig.for_model(
        "llama", vocab_size=256, num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path


TWO_RANKS = {"tensor_parallel_size": 2}
REFUSED = {
    "unknown key": (settings(topk=8), "must be 'block_topk' or 'candidate_topk', got 'topk'"),
    "no dict": ({"additional_config": {"cann_ops_tilelang": 8192}}, "must be dict, got int"),
    "text": (settings(candidate_topk="8192"), "candidate_topk must be an int or None, got str"),
    "too few": (settings(candidate_topk=15), "candidate_topk must be from 16 to 16384"),
    "too many": (settings(block_topk=513), "block_topk must be from 2 to 512"),
    "both": (settings(block_topk=4, candidate_topk=64), "block_topk must be None beside"),
    "index dim": ({"hf_overrides": {"index_head_dim": 64}}, "index_head_dim must be 128, got 64"),
    "dcp": (TWO_RANKS | {"decode_context_parallel_size": 2}, "support decode context parallelism"),
    "pcp": ({"prefill_context_parallel_size": 2}, "does not support prefill context parallelism"),
    "dbo": ({"enable_dbo": True}, "does not support dual-batch overlap"),
    "offloading": ({"kv_offloading_size": 1}, "does not support KV connectors or KV offloading"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_supported_is_named(in_engine, dsa, name):
    changes, message = REFUSED[name]
    assert message in in_engine("refusal", dsa, OURS | changes)


def test_other_models_are_named(in_engine, llama, tmp_path):
    config = AutoConfig.for_model("deepseek_v4", architectures=["DeepseekV4ForCausalLM"])
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    for path, architecture in (tmp_path, "DeepseekV4ForCausalLM"), (llama, "LlamaForCausalLM"):
        expected = f"CANN_SPARSE_MLA serves DeepSeek-V3.2 and GLM-5, got {architecture}"
        assert expected in in_engine("refusal", path, OURS)


@pytest.mark.parametrize(
    ("capability", "portable"), [((8, 0), True), ((8, 9), False), ((9, 0), False), ((10, 3), True)]
)
def test_each_gpu_gets_a_model_whose_index_cache_we_can_read(in_engine, dsa, capability, portable):
    model, cache = in_engine("model_and_cache", dsa, OURS | {"kv_cache_dtype": "fp8"}, capability)
    assert model == (
        "vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM" if portable else None
    )
    assert cache == "fp8_ds_mla"


def test_another_back_end_gives_its_own_tokens_and_imports_no_tilelang(in_engine, llama):
    beside, alone = (
        in_engine("generate", llama, [[prompt(20)]], OTHER | settings(unknown=1), 4, variables=each)
        for each in ({}, {"VLLM_PLUGINS": "cpu_platform"})
    )
    assert beside["requests"] == alone["requests"]
    ours = {name for name in beside["modules"] - alone["modules"] if not name.startswith("vllm.")}
    assert ours == {"cann_ops_tilelang.integrations.vllm._patches"}
    assert "tilelang" not in beside["modules"]


@pytest.mark.parametrize("has_named_backends", [True, False])
def test_another_release_fails_only_if_we_are_chosen(in_engine, llama, has_named_backends):
    message = in_engine("as_release", "0.37.1", has_named_backends, llama, OTHER)
    assert message.endswith("CANN_SPARSE_MLA needs vLLM 0.36, but this is vLLM 0.37.1")
