"""What the arguments of a model's forward call, all by name, say about it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.masking_utils import create_compression_mask

from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows


def tokens_of(keywords: Mapping[str, Any]) -> Tensor:
    """`[batch, tokens, ...]`: their numbers, or their embeddings."""
    ids = keywords.get("input_ids")
    return keywords["inputs_embeds"] if ids is None else ids


def cache_of(keywords: Mapping[str, Any]) -> Any:
    cache = keywords.get("cache")
    return keywords.get("past_key_values") if cache is None else cache


def rows_to_unpack(config: Any, keywords: Mapping[str, Any]) -> Rows | None:
    """Those that the layers will see, if they may hold several documents."""
    positions, offsets = keywords.get("position_ids"), keywords.get("cu_seq_lens_q")
    if positions is None and offsets is None:
        return None
    if keywords.get("input_ids") is None and keywords.get("inputs_embeds") is None:
        return None  # The stock code says what is wrong.
    tokens, mask = tokens_of(keywords), keywords.get("attention_mask")
    if tokens.shape[1] == 1:
        return None
    if isinstance(mask, dict):
        return Rows(mask["indexed_attention"], positions, tokens.shape[1])
    counts = create_compression_mask(
        config, tokens, mask, cache_of(keywords), cu_seq_lens_q=offsets
    )
    return Rows(counts, positions, tokens.shape[1])


def refuse_cache(when: str, keywords: Mapping[str, Any]) -> None:
    if (cache := cache_of(keywords)) is not None:
        raise ValueError(f"{when}, cache must be None, got a {type(cache).__name__}")
