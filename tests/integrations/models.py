"""Small random models of transformers, and ways to run them.

A CPU gets FP32 and tiny heads. A GPU gets BF16 and each family's real head sizes.
"""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
    StaticCache,
)

_COMMON = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    # Large enough that attention is far from uniform.
    "initializer_range": 0.15,
}
_MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 3,
}
_DSA = _MLA | {"index_n_heads": 8, "index_head_dim": 32, "index_topk": 512}
_REAL_MLA = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "head_dim": 64,
}
REAL_DSA = _REAL_MLA | {"index_head_dim": 128, "index_topk": 2048, "initializer_range": 0.06}

_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HY_V4 = _DSA | _EXPERTS | {"indexer_types": ["full", "shared"], "hc_magnitude": 1.5}
del _HY_V4["first_k_dense_replace"]
_VISION = {
    "glm5_next": {"depth": 1, "num_heads": 2, "projection_intermediate_size": 16},
    "hy_v4_vl": {"num_hidden_layers": 1, "num_attention_heads": 2, "max_image_size": 64},
    "mistral_large4": {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2}
    | {"image_size": 56},
}

# For each family: its settings, and those that differ on a GPU.
_FAMILIES = {
    "llama": ({}, {"head_dim": 128}),
    "qwen2": ({}, {"head_dim": 128}),
    "qwen3": ({}, {"head_dim": 128}),
    "mistral": ({"sliding_window": None}, {"head_dim": 128}),
    "phi3": ({"head_dim": 96}, {}),
    "gemma2": (
        {"sliding_window": 50, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
        {"head_dim": 256, "query_pre_attn_scalar": 200},
    ),
    # Every expert, so that rounding can't change the choice.
    "gpt_oss": (
        {"sliding_window": 50, "num_local_experts": 2, "num_experts_per_tok": 2},
        {"head_dim": 64},
    ),
    "deepseek_v3": (_MLA | {"head_dim": 16}, _REAL_MLA),
    "deepseek_v32": (
        _DSA,
        REAL_DSA | {"num_attention_heads": 128, "num_key_value_heads": 128, "index_n_heads": 64},
    ),
    "glm_moe_dsa": (
        _DSA | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
        REAL_DSA
        | {"num_attention_heads": 64, "num_key_value_heads": 64, "index_n_heads": 32}
        | {"qk_nope_head_dim": 192, "v_head_dim": 256},
    ),
    "deepseek_v4": (
        _EXPERTS
        | {"num_key_value_heads": 1, "q_lora_rank": 48, "o_groups": 2, "o_lora_rank": 16}
        | {"index_n_heads": 8, "index_head_dim": 32, "partial_rotary_factor": 0.25}
        | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
        | {"mlp_layer_types": ["hash_moe", "moe"]},
        {},
    ),
    "glm5_next": (
        _DSA
        | _EXPERTS
        | {"qk_rope_head_dim": 0, "linear_head_dim": 16, "linear_num_heads": 2}
        | {"layer_types": ["linear_attention", "indexed_attention"]},
        {},
    ),
    "hy_v4": (_HY_V4, {}),
    "hy_v4_vl": (
        _HY_V4 | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
        {},
    ),
    # Layers 1 and 4 take the keys of 0 and 3, and layer 2 has no RoPE.
    "mistral_large4": (
        {name: x for name, x in _DSA.items() if name != "q_lora_rank"}
        | {"num_hidden_layers": 5, "first_k_dense_replace": 5}
        | {"no_rope_layers": [1, 1, 0, 1, 1], "kv_source_layers": [0, 0, 2, 3, 3]}
        | {"indexer_types": ["full", "shared", "full", "full", "full"]},
        {},
    ),
    "dots3_note_text": (
        _DSA
        | {"num_hidden_layers": 3, "head_dim": 64, "sliding_window": 12}
        | {"layer_types": ["indexed_attention", "sliding_attention", "indexed_attention"]}
        | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 16}
        | {"swa_kv_lora_rank": 40, "swa_head_dim": 32, "swa_qk_nope_head_dim": 16},
        {},
    ),
    "axk2": (_DSA, {}),
}


def build(family, device="cpu", attention=None, **changes):
    settings, on_gpu = _FAMILIES.get(family, ({}, {}))
    settings = _COMMON | settings | (on_gpu if device == "cuda" else {}) | changes
    auto = AutoModelForImageTextToText if family in _VISION else AutoModelForCausalLM
    if family in _VISION:
        widths = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64}
        settings = {"text_config": settings, "vision_config": _VISION[family] | widths}
    torch.manual_seed(0)
    model = auto.from_config(
        AutoConfig.for_model(family, **copy.deepcopy(settings)),
        attn_implementation=attention,
        dtype=torch.bfloat16 if device == "cuda" else torch.float32,
    )
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.uniform_(parameter, 2, 6)
    return model.to(device).eval()


def batch(device="cpu", lengths=(300, 300, 171, 9)):
    """Padded on the left."""
    rng = torch.Generator().manual_seed(1)
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(2, _COMMON["vocab_size"], mask.shape, generator=rng) * mask
    return ids.to(device), mask.long().to(device)


@torch.no_grad()
def logits(model, ids, mask, chunks=None, static=False):
    """Those of the real tokens. `chunks` are the lengths of calls that share a cache."""
    cache = None
    if chunks:
        room = ids.shape[1] + 13
        cache = StaticCache(model.config, room) if static else DynamicCache(config=model.config)
    positions, results, first = (mask.cumsum(1) - 1).clamp(min=0), [], 0
    for length in chunks or [ids.shape[1]]:
        new = slice(first, first := first + length)
        inputs = {"attention_mask": mask[:, :first], "position_ids": positions[:, new]}
        results.append(model(ids[:, new], **inputs, cache=cache, use_cache=bool(chunks)).logits)
    return torch.cat(results, 1)[mask.bool()].float()


def assert_matches(run, ours, stock, in_fp32=None):
    """FP32 must agree. BF16 may be half as far again from the FP32 model as the stock code is."""
    got, expected = run(ours), run(stock)
    if stock.dtype == torch.float32:
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
        return
    exact = run(in_fp32 or copy.deepcopy(stock).float())
    for mine, theirs, right in zip(*map(tree_leaves, (got, expected, exact)), strict=True):
        assert (mine - right).norm() <= 1.5 * (theirs - right).norm()


def assert_generates_alike(ours, stock, ids, mask, **options):
    first, second = (
        model.generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False, **options)
        for model in (ours, stock)
    )
    assert first[:, ids.shape[1] :].unique().numel() > 2
    assert torch.equal(first, second)


class Watch(TorchDispatchMode):
    """The arguments of each call of our ops, by name, and the shape of every result of any op."""

    def __init__(self):
        super().__init__()
        self.calls, self.shapes = {}, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cann_ops_tilelang":
            self.calls.setdefault(op._opname, []).append(args)
        result = op(*args, **kwargs or {})
        self.shapes |= {x.shape for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result

    def saw_a_square(self, side):
        return any(sum(size >= side for size in shape) > 1 for shape in self.shapes)
