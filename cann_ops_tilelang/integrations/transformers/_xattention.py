"""XAttention behind transformers' interfaces for attention and for masks.

The mask function sees what a layer will attend to, and so decides: a plain causal prefill gets
`Sequences` in place of a mask, and all else the mask of the attention that the model had before.
"""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.masking_utils import (
    causal_mask_function,
    find_packed_sequence_indices,
    prepare_padding_mask,
)

from cann_ops_tilelang import xattention_prefill
from cann_ops_tilelang._arguments import (
    attention_dtypes,
    require_integers,
    require_one_of,
    require_range,
    require_types,
)
from cann_ops_tilelang.attention.xattention import contract
from cann_ops_tilelang.attention.xattention.contract import Threshold
from cann_ops_tilelang.integrations.transformers import _refusals
from cann_ops_tilelang.integrations.transformers._padding import Sequences

_CALL = "enable_xattention"
_NOT_PLAIN = (
    f"{_CALL} needs a causal mask with no more than padding, but this one is 4D, bidirectional or "
    "overlaid, or is that of packed sequences: pass a 2D attention_mask and a sequence to a row"
)
# What a model's eager attention may take. Anything else, such as a bias, would be left out.
_UNDERSTOOD = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout", "kwargs"}
_UNDERSTOOD |= {"softcap", "s_aux", "sliding_window"}
# What layers call the size of a query's head. The first that a layer has counts.
_HEAD_SIZES = "qk_head_dim", "head_dim", "head_size"

_ATTENTIONS, _MASKS = AttentionInterface(), AttentionMaskInterface()

_Model = TypeVar("_Model", bound=nn.Module)


def enable_xattention(
    model: _Model, *, threshold: Threshold = 0.9, block_size: int = 128, stride: int = 8
) -> _Model:
    """Make a causal decoder's prefill sparse with `xattention_prefill`, in place. Forward only.

    Decoding steps and sliding-window layers keep the attention that the model had. Call it again to
    change the settings, and ``model.set_attn_implementation`` to undo it. The model gets a copy of
    its config, which other models may share.

    Args:
        model: A model of transformers, or a wrapper of one. Of a multimodal model, only the text
            decoder changes.
        threshold: The share of attention that the kept blocks cover, from 0 to 1, or one for each
            head. 1 is dense attention.
        block_size: Tokens in a block: 64 or 128.
        stride: Tokens in a strided row of the estimate: 4, 8 or 16.

    Returns:
        ``model``.

    Raises:
        ValueError: XAttention can't compute this model's attention. It is then left as it was.
    """
    require_types(nn.Module, model=model)
    require_types(PreTrainedConfig, **{"model.config": getattr(model, "config", None)})
    block_size, stride = require_integers(block_size=block_size, stride=stride)
    require_one_of("block_size", block_size, contract.BLOCK_SIZES)
    require_one_of("stride", stride, contract.STRIDES)
    decoder = _checked_decoder(model)
    exact = (decoder._attn_implementation or "eager").rpartition(")|")[2]
    if exact not in _MASKS:
        raise ValueError(
            f"{_CALL} needs a model whose attention has a mask function, such as 'sdpa', "
            f"got {exact!r}"
        )
    route = _Route(_shares(threshold, decoder.num_attention_heads), block_size, stride, exact)

    AttentionInterface.register(route.name, route.attention)
    AttentionMaskInterface.register(route.name, route.mask)
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, name, copy.deepcopy(value, copies))
    for config in copies.values():
        if type(config) is type(decoder):  # there may be one for each layer
            config._attn_implementation = {"": route.name}
    return model


def _shares(threshold: Threshold, heads: int) -> float | tuple[float, ...]:
    given = threshold.tolist() if isinstance(threshold, Tensor) else threshold
    share, per_head = contract.split_threshold(given, torch.device("cpu"))
    contract.check_threshold("model", torch.empty(0, heads, device="cpu"), share, per_head)
    return share if per_head is None else tuple(per_head.tolist())


def _checked_decoder(model: Any) -> Any:
    """The config of the text decoder."""
    name, decoder = type(model).__name__, model.config.get_text_config(decoder=True)
    layers = [
        module
        for module in model.modules()
        if type(getattr(module, "config", None)) is type(decoder) and _eager_attention(module)
    ]
    if not layers:
        raise ValueError(
            f"{_CALL} needs a model that attends through transformers' AttentionInterface, "
            f"got {name}, which does not"
        )
    causal = [getattr(each, "is_causal", True) for each in (decoder, *layers)]
    if model.config.is_encoder_decoder or not all(causal):
        raise ValueError(
            f"{_CALL} needs a causal decoder, got {name}, which has bidirectional attention or "
            "cross-attention"
        )
    sparse = [layer for layer in layers if not _is_local(layer)]
    for layer in sparse:
        _check_layer(name, layer)
    if not sparse:
        warnings.warn(
            f"every layer of this {name} has a sliding window, so {_CALL} makes none sparse",
            stacklevel=3,
        )
    return decoder


def _check_layer(model_name: str, layer: Any) -> None:
    if hasattr(layer, "indexer"):
        raise ValueError(
            f"{_CALL} needs a model with dense attention, got {model_name}, which has an indexer "
            "of its own (enable_dsa serves DeepseekV32 and GlmMoeDsa)"
        )
    if others := inspect.signature(_eager_attention(layer)).parameters.keys() - _UNDERSTOOD:
        raise ValueError(
            f"{_CALL} can't compute the attention of {model_name}, which takes "
            f"{' and '.join(sorted(others))}"
        )
    # Under any other name, it is the op that refuses a size.
    if name := next((each for each in _HEAD_SIZES if hasattr(layer, each)), None):
        dim = getattr(layer, name)
        require_one_of(f"for {_CALL}, {name}", dim, contract.HEAD_DIMS)
        value_dim = getattr(layer, "v_head_dim", dim)
        require_one_of(f"for {_CALL}, v_head_dim", value_dim, contract.HEAD_DIMS)
        require_range(f"for {_CALL}, v_head_dim", value_dim, 1, dim, f" ({name})")
    if (device := next(layer.parameters()).device.type) not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{_CALL} needs a model on an NVIDIA GPU or the CPU, got {device}")


def _eager_attention(module: nn.Module) -> Any:
    """Each model has its own, beside its layers. None unless the module calls the interface."""
    forward = inspect.unwrap(type(module).forward)
    if "ALL_ATTENTION_FUNCTIONS" not in forward.__code__.co_names:
        return None
    return forward.__globals__.get("eager_attention_forward")


def _is_local(layer: Any) -> bool:
    """Whether it attends within a sliding window or a chunk."""
    _, by_layer = get_layer_types_and_kwargs(layer.config)
    return "sliding_window" in by_layer[layer.layer_idx]


@dataclass(frozen=True)
class _Route:
    threshold: float | tuple[float, ...]
    block_size: int
    stride: int
    exact: str  # the attention that the model had

    @property
    def name(self) -> str:
        """It holds every setting, as transformers' tables are shared by all models.

        It ends with the other's name, in which transformers looks for "flash".
        """
        settings = f"threshold={self.threshold}, block_size={self.block_size}, stride={self.stride}"
        return f"xattention({settings})|{self.exact}"

    def mask(self, **arguments: Any) -> Any:
        padding, q_length = arguments["attention_mask"], arguments["q_length"]
        if isinstance(padding, Sequences):
            return padding
        # A few tokens after a prefix are a decoding step too, which checks a draft.
        decodes = q_length == 1 or (q_length < self.block_size and arguments["q_offset"] > 0)
        if decodes or arguments.get("local_size") is not None:
            return _MASKS[self.exact](**arguments)
        if arguments["mask_function"] is not causal_mask_function:
            raise ValueError(_NOT_PLAIN)
        kv_length, first_key = arguments["kv_length"], arguments["kv_offset"]
        if padding is not None:
            padding = prepare_padding_mask(padding, kv_length, first_key)[:, first_key:]
        filled = int(arguments["q_offset"]) + q_length - first_key
        return Sequences.of(padding, q_length, kv_length, filled)

    def attention(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **keywords: Any
    ) -> tuple[Tensor, Tensor | None]:
        _refusals.check_outputs(_CALL, module.config, keywords)
        if isinstance(attention_mask, Sequences):
            self._check(attention_mask, v, keywords)
            prefill = functools.partial(
                xattention_prefill,
                block_size=self.block_size,
                stride=self.stride,
                threshold=self.threshold,
                softmax_scale=keywords.get("scaling"),
                softcap=keywords.get("softcap"),
                sinks=keywords.get("s_aux"),
            )
            return attention_mask.attend(prefill, q, k, v), None
        if q.shape[2] >= self.block_size and not _is_local(module):
            raise ValueError(_NOT_PLAIN)  # transformers hands a 4D mask straight to the layers
        return self._exact_attention(module)(q, k, v, attention_mask, **keywords)

    def _check(self, sequences: Sequences, v: Tensor, keywords: Mapping[str, Any]) -> None:
        _refusals.check_dropout(_CALL, keywords.get("dropout", 0))
        if not torch.is_autocast_enabled(v.device.type):
            _refusals.check_dtype(_CALL, v, attention_dtypes(v))
        if keywords.get("cu_seq_lens_q") is not None or keywords.get("is_causal") is False:
            raise ValueError(_NOT_PLAIN)
        # FlashAttention finds packed sequences by itself, whatever the mask says.
        positions = keywords.get("position_ids")
        may_be_packed = "flash" in self.exact and sequences.runs is None and positions is not None
        if may_be_packed and find_packed_sequence_indices(positions) is not None:
            raise ValueError(_NOT_PLAIN)

    def _exact_attention(self, module: Any) -> Callable[..., tuple[Tensor, Tensor | None]]:
        if self.exact == "eager":
            return functools.partial(_eager_attention(module), module)
        if "flash" in self.exact:  # it loads the kernels that the config names
            module = _With(module, config=_With(module.config, _attn_implementation=self.exact))
        return functools.partial(_ATTENTIONS[self.exact], module)


class _With:
    """An object, with other values for some attributes."""

    def __init__(self, original: Any, **changes: Any) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
