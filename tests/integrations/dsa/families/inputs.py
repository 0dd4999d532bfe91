"""The families that differ from DeepSeek-V3.2 in a few steps of their layer."""

import copy

import pytest
import torch

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.models import REAL_DSA, build
from tests.levels import slow_on_cpu, up_to_level

DOTS = "dots3_note_text"


def _real(heads, index_heads, nope, value, **others):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "v_head_dim": value}
    sizes |= {"index_n_heads": index_heads, "qk_nope_head_dim": nope}
    return REAL_DSA | sizes | {"index_topk": 64} | others  # Each top-k has kernels of its own.


_THREE_AXES = {"rope_type": "default", "mrope_section": [12, 10, 10]}
_ON_GPU = {
    "hy_v4": _real(32, 16, 192, 256),
    "hy_v4_vl": _real(32, 16, 192, 256, rope_parameters=_THREE_AXES),
    "mistral_large4": _real(64, 32, 64, 128),
    DOTS: _real(128, 64, 128, 128, head_dim=256),
    "axk2": _real(32, 16, 64, 64, kv_lora_rank=128, qk_rope_head_dim=32),
    "glm5_next": _real(64, 32, 256, 256, qk_rope_head_dim=0, index_kpool=16),
}
_GLM = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
    "indexer_types": ["full", "full", "shared"],
    "index_kpool": 4,
}
FAMILIES = tuple(_ON_GPU)
each_family = pytest.mark.parametrize("family", FAMILIES)
LENGTHS = 45, 45, 22, 3


def families(*by_default):
    """Level 2 takes the others too."""
    others = [family for family in FAMILIES if family not in by_default]
    return pytest.mark.parametrize("family", up_to_level(by_default, [], others))


def on_a_gpu_and(*on_the_cpu):
    """Below level 2, only a GPU takes the others."""
    cases = [family if family in on_the_cpu else slow_on_cpu(family) for family in FAMILIES]
    return pytest.mark.parametrize("family", cases)


def stock_model(family, device="cpu", attention=None, **changes):
    """A new model has ones and zeros where they would hide a step that was left out."""
    settings = _GLM if family == "glm5_next" else {}
    settings = settings | (_ON_GPU[family] if device == "cuda" else {}) | changes
    model = build(family, device, attention, **settings)
    for name, parameter in model.named_parameters():
        if name.endswith(("norm.weight", "scaling.bias")):
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
        elif name.endswith(("scaling.scale", "alpha", "compress_gate", "compress_ape")):
            torch.nn.init.normal_(parameter, std=1 if "ape" in name else 0.15)
    return model


def pair(family, device="cpu", **changes):
    stock = stock_model(family, device, **changes)
    return enable_dsa(copy.deepcopy(stock)), stock
