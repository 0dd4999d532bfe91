"""XAttention behind transformers' interfaces for attention and for masks.

The mask function sees what a layer will attend to, and so decides: a causal prefill gets
`Sequences` in place of a mask, and all else the mask of the attention that the model had before.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.masking_utils import find_packed_sequence_indices, prepare_padding_mask

from cann_ops_tilelang import xattention_prefill
from cann_ops_tilelang._torch.arguments import attention_dtypes
from cann_ops_tilelang.attention.xattention.contract import HEAD_DIMS
from cann_ops_tilelang.integrations.transformers import _config, _refusals
from cann_ops_tilelang.integrations.transformers._xattention import continuous_batching, masks
from cann_ops_tilelang.integrations.transformers._xattention.padding import Sequences

CALL = "enable_xattention"
MAX_HEAD_DIM = max(HEAD_DIMS)

ATTENTIONS, MASKS = AttentionInterface(), AttentionMaskInterface()

Shares = float | tuple[float, ...]  # for all of a layer's heads, or for each


def exact_of(name: str) -> str:
    """The attention behind a `Route.name`. Any other name stays as it is."""
    return name.rpartition(")|")[2]


def eager_attention(module: nn.Module) -> Any:
    """Each model has its own, beside its layers. None unless the module calls the interface."""
    forward = inspect.unwrap(type(module).forward)
    if "ALL_ATTENTION_FUNCTIONS" not in forward.__code__.co_names:
        return None
    return forward.__globals__.get("eager_attention_forward")


def is_local(layer: Any) -> bool:
    """Whether it attends within a sliding window or a chunk."""
    _, by_layer = get_layer_types_and_kwargs(layer.config)
    return "sliding_window" in by_layer[layer.layer_idx]


@dataclass(frozen=True)
class Route:
    thresholds: tuple[Shares, ...]  # for each layer, or one for all
    block_size: int
    stride: int
    exact: str  # the attention that the model had
    exact_layers: tuple[int, ...]  # beside the local ones
    _said: set[str] = field(default_factory=set, init=False)

    @property
    def name(self) -> str:
        """It holds every setting, as transformers' tables are shared by all models.

        It ends with the other's name, in which transformers looks for "flash".
        """
        threshold = self.thresholds[0] if len(self.thresholds) == 1 else list(self.thresholds)
        settings = f"threshold={threshold}, block_size={self.block_size}, stride={self.stride}"
        if self.exact_layers:
            settings += f", exact_layers={self.exact_layers}"
        return f"xattention({settings})|{self.exact}"

    def register(self) -> None:
        AttentionInterface.register(self.name, self.attention)
        AttentionMaskInterface.register(self.name, self.mask)
        continuous_batching.wrap_manager(exact_of)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled model has only the name in its config, which a new process does not know."""
        vars(self).update(state, _said=set())
        self.register()

    def mask(self, **arguments: Any) -> Any:
        padding, q_length = arguments["attention_mask"], arguments["q_length"]
        if isinstance(padding, Sequences):
            return padding
        # A few tokens after a prefix are a decoding step too, which checks a draft.
        decodes = q_length == 1 or (q_length < self.block_size and arguments["q_offset"] > 0)
        if decodes or arguments.get("local_size") is not None:
            return MASKS[self.exact](**arguments)
        causal = masks.as_causal(arguments["mask_function"])
        if causal is None:
            return MASKS[self.exact](**arguments)
        kv_length, first_key = arguments["kv_length"], arguments["kv_offset"]
        if padding is not None:
            padding = prepare_padding_mask(padding, kv_length, first_key)[:, first_key:]
        filled = int(arguments["q_offset"]) + q_length - first_key
        sequences = Sequences.of(arguments, padding, filled)
        return sequences if causal.documents is None else sequences.packed(causal.documents)

    def attention(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **keywords: Any
    ) -> tuple[Tensor, Tensor | None]:
        _refusals.check_outputs(CALL, module.config, keywords)
        _refusals.check_whole_sequences(CALL, self.exact)
        if isinstance(attention_mask, Sequences):
            if (sequences := self._sparse(module, q, v, attention_mask, keywords)) is not None:
                return self._prefill(module, q, k, v, sequences, keywords), None
            attention_mask = MASKS[self.exact](**attention_mask.mask_arguments)
        elif q.shape[2] >= self.block_size and not is_local(module):
            self._say("a mask that is 4D, bidirectional or overlaid, as for an image")
        attention_mask = masks.fitted(attention_mask, q.shape[2], k.shape[2])
        return self._exact_attention(module)(q, k, v, attention_mask, **keywords)

    def _sparse(
        self, module: Any, q: Tensor, v: Tensor, sequences: Sequences, keywords: Mapping[str, Any]
    ) -> Sequences | None:
        """What the layer attends to, or None if XAttention can't compute that."""
        if module.layer_idx in self.exact_layers:
            return None
        if (dim := max(q.shape[3], v.shape[3])) > MAX_HEAD_DIM:
            self._say(f"heads of {dim}")
            return None
        if keywords.get("is_causal") is False:
            self._say("is_causal=False")
            return None

        # FlashAttention finds packed sequences by itself, whatever the mask says.
        offsets, positions = keywords.get("cu_seq_lens_q"), keywords.get("position_ids")
        if offsets is not None:
            tokens = torch.arange(len(q) * q.shape[2], device=offsets.device).view(len(q), -1)
            documents = torch.searchsorted(offsets, tokens, right=True)
        elif "flash" in self.exact and sequences.groups is None and positions is not None:
            documents = find_packed_sequence_indices(positions.expand(len(q), -1))
        else:
            documents = None
        if documents is None:
            return sequences
        if sequences.is_padded or sequences.filled != q.shape[2]:
            self._say("packed sequences with padding or after a prefix")
            return None
        return sequences.packed(documents)

    def _prefill(
        self,
        module: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sequences: Sequences,
        keywords: Mapping[str, Any],
    ) -> Tensor:
        _refusals.check_dropout(CALL, keywords.get("dropout", 0))
        if not torch.is_autocast_enabled(v.device.type):
            _refusals.check_dtype(CALL, v, attention_dtypes(v))
        scaling, dim, value_dim = keywords.get("scaling"), q.shape[3], v.shape[3]
        prefill = functools.partial(
            xattention_prefill,
            block_size=self.block_size,
            stride=self.stride,
            threshold=self.thresholds[module.layer_idx if len(self.thresholds) > 1 else 0],
            softmax_scale=dim**-0.5 if scaling is None else scaling,
            softcap=keywords.get("softcap"),
            sinks=keywords.get("s_aux"),
        )
        q, k = (_widened(x, max(dim, value_dim)) for x in (q, k))
        out = sequences.attend(prefill, q, k, _widened(v, value_dim))
        return out[..., :value_dim].contiguous()

    def _say(self, cause: str) -> None:
        if not torch.compiler.is_compiling() and cause not in self._said:
            self._said.add(cause)
            warnings.warn(
                f"{CALL} can't make attention sparse with {cause}, so there the model keeps its "
                "exact attention",
                stacklevel=1,
            )

    def _exact_attention(self, module: Any) -> Callable[..., tuple[Tensor, Tensor | None]]:
        if self.exact == "eager":
            return functools.partial(eager_attention(module), module)
        if "flash" in self.exact:  # it loads the kernels that the config names
            module = _With(module, config=_With(module.config, **{_config.ATTENTION: self.exact}))
        return functools.partial(ATTENTIONS[self.exact], module)


def _widened(x: Tensor, least: int) -> Tensor:
    """To a head size that the kernels take. Zeros change no score."""
    missing = min(size for size in HEAD_DIMS if size >= least) - x.shape[3]
    return nn.functional.pad(x, (0, missing)) if missing else x


class _With:
    """An object, with other values for some attributes."""

    def __init__(self, original: Any, **changes: Any) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
