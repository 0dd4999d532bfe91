import copy

import torch

from cann_ops_tilelang.integrations.transformers import enable_mhc
from tests.integrations.models import build

FAMILIES = ("deepseek_v4", "glm5_next", "hy_v4", "hy_v4_vl")
LENGTHS = (21, 21, 9)


def stock_model(family="deepseek_v4", device="cpu", **changes):
    """A new model's biases are 0 and its norms 1, which would hide a mix-up of either."""
    model = build(family, device, **{"hc_eps": 0.01, "rms_norm_eps": 0.003} | changes)
    for name, parameter in model.named_parameters():
        if name.endswith(("base", "scale", "layernorm.weight")):
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def pair(family="deepseek_v4", device="cpu", **changes):
    stock = stock_model(family, device, **changes)
    return enable_mhc(copy.deepcopy(stock)), stock


def gradients(model, ids, mask):
    model.zero_grad()
    labels = ids.where(mask.bool() & mask.roll(1, 1).bool(), -100)
    model(ids, attention_mask=mask, labels=labels, use_cache=False).loss.backward()
    return {name: x.grad.float() for name, x in model.named_parameters() if x.grad is not None}
