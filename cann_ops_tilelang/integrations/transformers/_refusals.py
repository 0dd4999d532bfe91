"""What neither kind of sparse attention can compute."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor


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


def check_dtype(call: str, states: Tensor, allowed: Collection[torch.dtype]) -> None:
    if states.dtype not in allowed:
        raise ValueError(
            f"on {states.device.type}, {call} needs a model or an autocast in "
            f"{' or '.join(map(str, allowed))}, got {states.dtype}"
        )
