"""Which of a layer's projections may be called otherwise than the stock code calls them.

`enable_dsa` gives some of them a chunk of tokens at a time, and finds the matrix of `kv_b_proj` by
applying it to an identity. Both are right only for one affine map of each token that nobody
watches. A module can't be asked that, so those that are known to be one are listed here, and any
other gets the stock code's call.
"""

from typing import Any

import torch
from torch import Tensor, nn

from cann_ops_tilelang._torch.hooks import has_global_hooks, own_hooks

_LINEAR = "torch.nn.modules.linear.Linear.forward"
# By name, as their packages need not be installed.
_AFFINE = {
    _LINEAR,
    "torch.nn.modules.linear.Identity.forward",
    "torch.nn.modules.dropout.Dropout.forward",
    "torch.nn.modules.module._forward_unimplemented",  # a container's
    "transformers.integrations.finegrained_fp8.FP8Linear.forward",
    "transformers.integrations.finegrained_fp8.FP8GroupedLinear.forward",
    "transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4GroupedLinear.forward",
    "bitsandbytes.nn.modules.Linear4bit.forward",
    "bitsandbytes.nn.modules.Linear8bitLt.forward",
    "peft.tuners.adalora.layer.SVDLinear.forward",
    "peft.tuners.ia3.layer.Linear.forward",
    "peft.tuners.loha.layer.LoHaLayer.forward",
    "peft.tuners.lokr.layer.LoKrLayer.forward",
    "peft.tuners.lora.bnb.Linear4bit.forward",
    "peft.tuners.lora.bnb.Linear8bitLt.forward",
    "peft.tuners.lora.dora.DoraLinearLayer.forward",
    "peft.tuners.lora.layer.Linear.forward",
}
# The hooks and wrappers of FSDP and of tensor parallelism only move data.
_DISTRIBUTED = "torch.distributed.", "transformers.distributed."


def obstacle(projection: nn.Module) -> str | None:
    """What keeps it from counting as an affine map, if anything."""
    if has_global_hooks():
        return "is under a global hook"
    for part in projection.modules():
        if (found := _obstacle_in(part)) is not None:
            return found
    return None


def _obstacle_in(part: Any) -> str | None:
    forward = type(part).forward
    name = f"{forward.__module__}.{forward.__qualname__}"
    if name not in _AFFINE:
        return f"has a module of the class {type(part).__name__}"
    # A tensor subclass may quantise the input too.
    if name == _LINEAR and not type(part.weight).__module__.startswith("torch."):
        return f"has a weight of the class {type(part.weight).__name__}"
    for variant in lora_variants(part):
        if variant != "DoraLinearVariant":
            return f"has an adapter of the class {variant}"
    if (scale := getattr(part, "activation_scale", None)) is not None and scale.is_meta:
        return "has an offloaded activation_scale"

    if not all(map(_is_distributed, own_hooks(part))):
        return "has a hook"
    if "forward" in part.__dict__:
        wrapped = getattr(part, "_old_forward", part.forward)  # under accelerate's `device_map`
        if getattr(wrapped, "__func__", None) is not forward and not _is_distributed(wrapped):
            return "has a patched forward"
    return None


def lora_variants(module: Any) -> list[str]:
    """The classes with which PEFT makes the module's active adapters other than plain LoRA."""
    variants = getattr(module, "lora_variant", {})
    return [type(variants[name]).__name__ for name in variants if name in module.active_adapters]


def _is_distributed(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith(_DISTRIBUTED)


def has_bias(projection: nn.Module) -> bool:
    return any(isinstance(getattr(part, "bias", None), Tensor) for part in projection.modules())


def affine_map(projection: nn.Module, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """Its `[inputs, outputs]` matrix and its bias, for inputs `like` these.

    Its `weight` is not that matrix if it is quantised, offloaded, sharded or under an adapter.
    Under an adapter's dropout, the tokens share one mask.
    """
    is_biased, magnitude = has_bias(projection), None
    for part in projection.modules():
        if (scale := getattr(part, "activation_scale", None)) is not None:
            # Static FP8 would round or clip a 1. This becomes exactly 256.
            magnitude = 256 * scale.detach().reshape(()).to(like.device)
    if is_biased and magnitude is None:
        magnitude = 16  # or the sum with the bias would round away the weights' last bits

    width = like.shape[-1]
    # A last row of zeros gives the bias.
    probe = torch.eye(width + int(is_biased), width, dtype=like.dtype, device=like.device)
    if magnitude is None:
        return projection(probe), None
    result = projection(probe * magnitude)
    if is_biased:
        return (result[:-1] - result[-1]) / magnitude, result[-1]
    return result / magnitude, None
