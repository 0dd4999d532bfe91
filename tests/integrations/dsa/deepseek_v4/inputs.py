"""A DeepSeek-V4 with one layer of each type."""

import copy

import torch

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.models import build

SLIDING, CSA, HCA = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
# No padding is a multiple of a ratio.
LENGTHS = 70, 69, 35, 3

_TINY = {"sliding_window": 12, "compress_rates": {CSA: 4, HCA: 16}, "index_topk": 128}
_FLASH = {
    "num_attention_heads": 64,
    "head_dim": 512,
    "partial_rotary_factor": 0.125,
    "o_groups": 8,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "initializer_range": 0.06,
}


def stock_model(device="cpu", layer_types=(CSA, SLIDING, HCA), **changes):
    """On a GPU it has V4-Flash's heads, window, ratios and top-k."""
    layers = {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types)}
    layers["mlp_layer_types"] = ["moe"] * len(layer_types)
    sizes = _FLASH if device == "cuda" else _TINY
    model = build("deepseek_v4", device, **sizes | layers | changes)
    for name, parameter in model.named_parameters():
        if name.endswith(("position_bias", "norm.weight")):
            parameter.data += 0.3 * torch.randn(parameter.shape).to(parameter)
        elif name.endswith("sinks"):
            parameter.data -= 3
    return model


def pair(device="cpu", **changes):
    stock = stock_model(device, **changes)
    return enable_dsa(copy.deepcopy(stock)), stock


def lengths_on(device):
    return (300, 299, 131, 3) if device == "cuda" else LENGTHS


def indexer_of(model):
    return model.model.layers[0].self_attn.compressor.indexer


def picks_of(model, run):
    """Those of the first layer, whose input no attention has touched."""
    found = []
    with indexer_of(model).register_forward_hook(lambda _, __, picks: found.append(picks)):
        run(model)
    return torch.cat(found, 1)
