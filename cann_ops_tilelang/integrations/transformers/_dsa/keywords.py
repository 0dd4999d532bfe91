"""What the arguments of a model's forward call, all by name, say about it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def tokens_of(keywords: Mapping[str, Any]) -> Tensor:
    """`[batch, tokens, ...]`: their numbers, or their embeddings."""
    ids = keywords.get("input_ids")
    return keywords["inputs_embeds"] if ids is None else ids


def cache_of(keywords: Mapping[str, Any]) -> Any:
    cache = keywords.get("cache")
    return keywords.get("past_key_values") if cache is None else cache


def refuse_cache(when: str, keywords: Mapping[str, Any]) -> None:
    if (cache := cache_of(keywords)) is not None:
        raise ValueError(f"{when}, cache must be None, got a {type(cache).__name__}")
