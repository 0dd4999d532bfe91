"""Checks what of a model XAttention can compute, and gives the model a `Route` for that."""

import copy
import inspect
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from cann_ops_tilelang._torch.arguments import require_integers, require_one_of, require_types
from cann_ops_tilelang.attention.xattention import contract
from cann_ops_tilelang.attention.xattention.contract import Threshold
from cann_ops_tilelang.integrations.transformers._config import attention_of, set_attention
from cann_ops_tilelang.integrations.transformers._xattention.route import (
    CALL,
    MASKS,
    MAX_HEAD_DIM,
    Route,
    Shares,
    eager_attention,
    exact_of,
    is_local,
)

# What a model's eager attention may take. Anything else, such as a bias, would be left out.
_UNDERSTOOD = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout", "kwargs"}
_UNDERSTOOD |= {"softcap", "s_aux", "sliding_window"}
# What layers call the size of a query's head. The first that a layer has counts.
_HEAD_SIZES = "qk_head_dim", "head_dim", "head_size"

_Model = TypeVar("_Model", bound=nn.Module)


def enable_xattention(
    model: _Model,
    *,
    threshold: Threshold | Sequence[Threshold] = 0.9,
    block_size: int = 128,
    stride: int = 8,
) -> _Model:
    """Make a causal decoder's prefill sparse with `xattention_prefill`, in place. Forward only.

    Decoding steps and sliding-window layers keep the attention that the model had. So does, with a
    warning, whatever else can't be sparse. Call it again to change the settings, and
    ``model.set_attn_implementation`` to undo it. The model gets a copy of its config, which other
    models may share.

    Args:
        model: A model of transformers, or a wrapper of one. Of a multimodal model, only the text
            decoder changes.
        threshold: The share of attention that the kept blocks cover, from 0 to 1. 1 is dense
            attention. A list or tensor gives one for each head (``[H]``), each layer
            (``[layers, 1]``) or each layer and head (``[layers, H]``).
        block_size: Tokens in a block: 64 or 128.
        stride: Tokens in a strided row of the estimate: 4, 8 or 16.

    Returns:
        ``model``.

    Raises:
        ValueError: The model is no causal decoder with dense attention. It is left as it was.
    """
    require_types(nn.Module, model=model)
    config: Any = getattr(model, "config", None)
    require_types(PreTrainedConfig, **{"model.config": config})
    block_size, stride = require_integers(block_size=block_size, stride=stride)
    require_one_of("block_size", block_size, contract.BLOCK_SIZES)
    require_one_of("stride", stride, contract.STRIDES)
    decoder = config.get_text_config(decoder=True)
    layers = _attention_layers(model, decoder)
    exact = exact_of(attention_of(decoder) or "eager")
    if exact not in MASKS:
        raise ValueError(
            f"{CALL} needs a model whose attention has a mask function, such as 'sdpa', "
            f"got {exact!r}"
        )
    thresholds = _thresholds(threshold, decoder)

    full = [layer for layer in layers if not is_local(layer)]
    causes = {layer.layer_idx: cause for layer in full if (cause := _obstacle(layer))}
    name = type(model).__name__
    if not full:
        message = f"every layer of this {name} has a sliding window, so {CALL} makes none sparse"
        warnings.warn(message, stacklevel=2)
    elif causes:
        warnings.warn(
            f"{CALL} can't make attention sparse with {' or '.join(sorted({*causes.values()}))}, "
            f"so layers {sorted(causes)} of this {name} keep their exact attention",
            stacklevel=2,
        )
    if all(layer.layer_idx in causes for layer in full):
        return model

    route = Route(thresholds, block_size, stride, exact, tuple(causes))
    route.register()
    for layer in layers:
        layer._xattention_route = route  # so that it is pickled with them
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, name, copy.deepcopy(value, copies))
    for own in copies.values():
        if type(own) is type(decoder):  # there may be one for each layer
            set_attention(own, route.name)
    return model


def _thresholds(threshold: Any, decoder: Any) -> tuple[Shares, ...]:
    given = threshold.tolist() if isinstance(threshold, (Tensor, np.ndarray)) else threshold
    layers, heads = decoder.num_hidden_layers, decoder.num_attention_heads
    if not isinstance(given, (list, tuple)):
        return (_shares(given, heads),)
    if any(isinstance(each, (list, tuple, np.ndarray, Tensor)) for each in given):
        if len(given) != layers:
            raise ValueError(
                f"a threshold for each layer must have {layers} rows, got {len(given)}"
            )
        return tuple(_shares(row, heads) for row in given)
    if len(given) not in (1, heads):
        raise ValueError(
            f"threshold must have shape [], [1] or [H] = [{heads}], got [{len(given)}]. For each "
            f"layer its own, give [layers, 1] or [layers, H], with {layers} layers"
        )
    return (_shares(given, heads),)


def _shares(threshold: Threshold, heads: int) -> Shares:
    given = threshold.tolist() if isinstance(threshold, Tensor) else threshold
    share, per_head = contract.split_threshold(given, torch.device("cpu"))
    contract.check_threshold("model", torch.empty(0, heads, device="cpu"), share, per_head)
    if per_head is None:
        return share
    return per_head.item() if per_head.numel() == 1 else tuple(per_head.tolist())


def _attention_layers(model: Any, decoder: Any) -> list[Any]:
    """Those of the text decoder, whose config is `decoder`."""
    name = type(model).__name__
    layers = [
        module
        for module in model.modules()
        if type(getattr(module, "config", None)) is type(decoder) and eager_attention(module)
    ]
    if not layers:
        raise ValueError(
            f"{CALL} needs a model that attends through transformers' AttentionInterface, "
            f"got {name}, which does not"
        )
    causal = [getattr(each, "is_causal", True) for each in (decoder, *layers)]
    if model.config.is_encoder_decoder or not all(causal):
        raise ValueError(
            f"{CALL} needs a causal decoder, got {name}, which has bidirectional attention or "
            "cross-attention"
        )
    if any(hasattr(part, "indexer") for layer in layers for part in layer.modules()):
        raise ValueError(
            f"{CALL} needs a model with dense attention, got {name}, which has an indexer of its "
            "own (enable_dsa serves DeepseekV32 and GlmMoeDsa)"
        )
    for layer in layers:
        if (device := next(layer.parameters()).device.type) not in ("cpu", "cuda", "meta"):
            raise ValueError(f"{CALL} needs a model on an NVIDIA GPU or the CPU, got {device}")
    return layers


def _obstacle(layer: Any) -> str | None:
    """What keeps it from being sparse, if anything."""
    if others := inspect.signature(eager_attention(layer)).parameters.keys() - _UNDERSTOOD:
        return " and ".join(sorted(others))
    # Under any other name, a size shows in the forward pass.
    dim = next((getattr(layer, each) for each in _HEAD_SIZES if hasattr(layer, each)), 0)
    dim = max(dim, getattr(layer, "v_head_dim", 0))
    return f"heads of {dim}" if dim > MAX_HEAD_DIM else None
