"""Reads the mask functions that transformers composes, to tell which are causal after all."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils


class Causal(NamedTuple):
    documents: Tensor | None = None  # `[batch, tokens]` numbers, if each attends only to itself


def as_causal(function: Callable[..., Any]) -> Causal | None:
    """None for any other mask. To look at an overlay waits for the device."""
    if function is masking_utils.causal_mask_function:
        return Causal()
    match _made_by(function):
        # It comes only with documents, within which positions count up.
        case "remap_positions_for_packed_sequence", {"mask_function": base}:
            return as_causal(base)
        case "and_masks", {"mask_functions": (base, other)}:
            maker, held = _made_by(other)
            if maker == "packed_sequence_mask_function" and (found := as_causal(base)):
                return Causal(held["packed_sequence_mask"]) if found.documents is None else None
        case "or_masks", {"mask_functions": (base, other)}:
            maker, held = _made_by(other)
            # A multimodal model's prompt without an image.
            if maker == "blockwise_overlay" and (held["block_sequence_ids"] < 0).all():
                return as_causal(base)
    return None


def _made_by(function: Callable[..., Any]) -> tuple[str, Any]:
    """The function of transformers that returned this closure, and what it holds."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return "", {}
    return function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals


def fitted(mask: Any, q_length: int, kv_length: int) -> Any:
    """For a layer whose cache holds fewer or more keys than the first one's, as after pruning.

    That is possible if the mask hides none of the earlier keys, and so need not know which remain.
    """
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[3] in (q_length, kv_length):
        return mask
    earlier, own = mask.tensor_split([-q_length], 3)
    if not earlier.numel() or (earlier != own[..., -1:, -1:]).any():
        return mask
    return torch.cat((earlier[..., :1].expand(-1, -1, -1, kv_length - q_length), own), 3)
