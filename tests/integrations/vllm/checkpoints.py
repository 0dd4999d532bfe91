"""Tiny random checkpoints of both families, with the real sizes of a head."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

VOCABULARY = 256

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "q_lora_rank": 128,
    "first_k_dense_replace": 9,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,  # as transformers has it in two of GLM's norms, whatever this says
    "initializer_range": 0.08,  # Attention is far from uniform, so the picks matter.
    "eos_token_id": None,
}
_FAMILIES = {
    "deepseek_v32": {"num_hidden_layers": 2},
    "glm_moe_dsa": {
        "num_hidden_layers": 3,
        "indexer_types": ["full", "shared", "full"],
        "indexer_rope_interleave": True,
    },
}
FAMILIES = list(_FAMILIES)

# Triton's interpreter takes a millisecond for each head of each token.
_SIZES = {
    "cpu": {"num_attention_heads": 2, "index_n_heads": 4, "index_topk": 16},
    "cuda": {"num_attention_heads": 16, "index_n_heads": 64, "index_topk": 256},
}


class Drafter(nn.Module):
    """The layer for multi-token prediction (MTP), which transformers lacks."""

    def __init__(self, config):
        super().__init__()
        size, alone = config.hidden_size, copy.deepcopy(config)
        alone.num_hidden_layers, alone.layer_types = 1, config.layer_types[:1]
        self.enorm, self.hnorm = (nn.RMSNorm(size, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = nn.Linear(2 * size, size, bias=False)
        self.model = AutoModel.from_config(alone)

    def forward(self, embeddings, hidden):
        embeddings = torch.cat((0 * embeddings[:1], embeddings[1:]))
        joined = self.eh_proj(torch.cat((self.enorm(embeddings), self.hnorm(hidden)), -1))
        return self.model(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0]


@dataclass
class Checkpoint:
    path: Path
    model: nn.Module  # in FP32, with the values that the file has
    drafter: Drafter


def save(path, family, device, *, dtype=None, block_fp8=False, **changes):
    settings = _COMMON | _FAMILIES[family] | _SIZES[device] | changes
    config = AutoConfig.for_model(
        family, num_key_value_heads=settings["num_attention_heads"], **settings
    )
    torch.manual_seed(0)
    model, drafter = AutoModelForCausalLM.from_config(config).eval(), Drafter(config).eval()

    layer = f"model.layers.{config.num_hidden_layers}."
    weights = model.state_dict() | drafter.model.layers[0].state_dict(prefix=layer)
    for name in ("enorm", "hnorm", "eh_proj"):
        weights[f"{layer}{name}.weight"] = getattr(drafter, name).weight.detach()
    weights[f"{layer}shared_head.norm.weight"] = drafter.model.norm.weight.detach()

    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    stored = {}
    for name, weight in weights.items():
        if block_fp8 and weight.dim() == 2 and not any(each in name for each in _NOT_QUANTIZED):
            stored[name], stored[f"{name}_scale_inv"] = _round_blocks(weight)
        else:
            stored[name] = weight.copy_(weight.to(dtype)).to(dtype)

    fields = config.to_dict() | {
        "architectures": [type(model).__name__],
        "dtype": str(dtype).removeprefix("torch."),
    }
    if block_fp8:
        fields["quantization_config"] = _BLOCK_FP8
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(fields))
    save_file(stored, path / "model.safetensors")
    return Checkpoint(path, model.to(device), drafter.to(device))


_NOT_QUANTIZED = "embed_tokens", "lm_head", "weights_proj", "eh_proj"
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def _round_blocks(weight):
    """Rounds `weight` in place, and returns its E4M3 values and a scale for each block."""
    rows, columns = weight.shape
    blocks = nn.functional.pad(weight, (0, 0, 0, -rows % 128)).view(-1, 128, columns // 128, 128)
    scales = torch.exp2(torch.log2(blocks.abs().amax((1, 3), keepdim=True) / 448).ceil())
    values = (blocks / scales).to(torch.float8_e4m3fn)
    weight.copy_((values.float() * scales).view(-1, columns)[:rows])
    return values.view(-1, columns)[:rows].clone(), scales[:, 0, :, 0].contiguous()
