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


def first_picks(model, run):
    """Those of the first layer, whose input no attention has touched."""
    found = []
    indexer = model.model.layers[0].self_attn.indexer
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
