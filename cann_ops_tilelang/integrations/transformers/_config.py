"""Which attention a config names. transformers keeps that in a private attribute."""

from typing import Any

ATTENTION = "_attn_implementation"


def attention_of(config: Any) -> str | None:
    return getattr(config, ATTENTION)


def set_attention(config: Any, name: str) -> None:
    """For this config alone: a plain name would also reach its sub-configs."""
    setattr(config, ATTENTION, {"": name})
