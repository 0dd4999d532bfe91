"""An engine's options, and prompts."""

import random

from tests.integrations.vllm.checkpoints import VOCABULARY

_CUDA_MODEL = "vllm.models.deepseek_v32.nvidia"


def options(device, *, portable=False, **changes):
    common = {
        "attention_backend": "CANN_SPARSE_MLA",
        "skip_tokenizer_init": True,
        "max_num_seqs": 4,
        "gpu_memory_utilization": 0.04,
        "kv_cache_memory_bytes": 2**27,
        "kernel_config": {"enable_jit_warmup": False},
    }
    if device == "cuda":
        common |= {"max_model_len": 4096, "max_num_batched_tokens": 1024}
        common["compilation_config"] = {"cudagraph_capture_sizes": [4, 8, 16, 192]}
        common["kernel_config"]["linear_backend"] = "triton"  # DeepGEMM would compile for minutes
        return common | changes
    common |= {
        "dtype": "float32",
        "max_model_len": 384,
        "max_num_batched_tokens": 96,
        "enforce_eager": True,
    }
    if not portable:  # A CPU would get the portable model.
        common["model_class_overrides"] = {
            "DeepseekV32ForCausalLM": f"{_CUDA_MODEL}.model:DeepseekV32ForCausalLM",
            "GlmMoeDsaForCausalLM": f"{_CUDA_MODEL}.model:DeepseekV32ForCausalLM",
            "DeepseekV32MTPModel": f"{_CUDA_MODEL}.mtp:DeepseekV32MTP",
        }
    return common | changes


def settings(**ours):
    return {"additional_config": {"cann_ops_tilelang": ours}}


def prompt(length, seed=0):
    """Those of one seed begin alike."""
    return random.Random(seed).choices(range(VOCABULARY), k=length)


# Each of the first two fills a page while it decodes, and there is no page left for the second.
CROWDED = [prompt(60, seed=1), prompt(59, seed=2), prompt(5, seed=3)]
CROWDED_OPTIONS = {"max_model_len": 128, "max_num_batched_tokens": 48, "num_gpu_blocks_override": 4}
