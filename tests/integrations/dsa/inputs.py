"""The models that the tests of `enable_dsa` share."""

import copy

import peft
import pytest
import torch

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.models import batch, build

both_families = pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])


LENGTHS = 150, 150, 91, 9


def pair(family="deepseek_v32", device="cpu", **changes):
    stock = build(family, device, **changes)
    return enable_dsa(copy.deepcopy(stock)), stock


def indexed_layers(model):
    """The attention layers that attend to picks."""
    decoder = model.get_decoder()
    layers = zip(decoder.layers, decoder.config.layer_types, strict=False)
    return [layer.self_attn for layer, kind in layers if kind == "indexed_attention"]


def selection_of(modeling):
    """The name of the stock function that takes an indexer's scores."""
    names = "select_indexer_tokens", "select_compression_indices"
    return next(name for name in names if hasattr(modeling, name))


def first_picks(model, run):
    """Those of the first layer, whose input no picks have touched."""
    found = []
    indexer = indexed_layers(model)[0].indexer
    with indexer.register_forward_hook(lambda _, __, picks: found.append(picks)):
        run(model)
    return torch.cat(found, 1)


def packed(device, lengths):
    ids, mask = batch(device, lengths)
    starts = torch.tensor([0, *lengths], dtype=torch.int32, device=device).cumsum(0).int()
    positions = (mask.cumsum(1) - 1)[mask.bool()]
    return {
        "input_ids": ids[mask.bool()][None],
        "position_ids": positions[None],
        "cu_seq_lens_q": starts,
    }


PROJECTIONS = ["q_b_proj", "kv_b_proj", "o_proj", "wq_b", "weights_proj"]


def adapted(config, device="cpu", *others, **changes):
    """Ours and the stock model, with adapters that are far from their start."""
    stock = peft.get_peft_model(build("deepseek_v32", device, **changes), config)
    for number, other in enumerate(others):
        stock.add_adapter(f"other{number}", other)
    for name, parameter in stock.named_parameters():
        if "default" in name or "other" in name:
            parameter.data += 0.05 * torch.randn_like(parameter) * ("ranknum" not in name)
    return enable_dsa(copy.deepcopy(stock).eval()), stock.eval()


def lora(*targets, **options):
    return peft.LoraConfig(target_modules=list(targets), task_type="CAUSAL_LM", **options)
