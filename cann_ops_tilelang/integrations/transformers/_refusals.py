"""What neither kind of sparse attention can compute."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cann_ops_tilelang._torch.hooks import is_under_context_parallel


def check_outputs(call: str, config: Any, keywords: Mapping[str, Any]) -> None:
    if keywords.get("output_attentions", config.output_attentions):
        raise ValueError(
            f"output_attentions must be False after {call}, which never forms the attention's "
            "weights, got True"
        )


def check_dropout(call: str, dropout: float) -> None:
    if dropout:
        raise ValueError(
            f"the attention's dropout must be 0 after {call}, got {dropout}: call model.eval(), "
            "or load the model without it"
        )


def check_whole_sequences(call: str, implementation: str | None) -> None:
    """Both ways to shard a sequence wrap the dense attention, which the sparse one never calls."""
    if is_under_context_parallel():
        sharding = "PyTorch's context_parallel"
    elif _package_of(ALL_ATTENTION_FUNCTIONS.get(implementation)).startswith("deepspeed"):
        sharding = "DeepSpeed's sequence parallelism"
    else:
        return
    raise ValueError(
        f"{call} needs whole sequences on each rank, got a call under {sharding}, where each rank "
        "would attend to its own shard only"
    )


def _package_of(function: Any) -> str:
    return getattr(function, "__module__", None) or ""


def check_dtype(call: str, states: Tensor, allowed: Collection[torch.dtype]) -> None:
    if states.dtype not in allowed:
        raise ValueError(
            f"on {states.device.type}, {call} needs a model or an autocast in "
            f"{' or '.join(map(str, allowed))}, got {states.dtype}"
        )
