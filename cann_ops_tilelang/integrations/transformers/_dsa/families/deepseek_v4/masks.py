"""What stands in for the stock model's masks, whose sliding one is `[tokens, tokens]`.

It is a dictionary too. Beside the stock counts of real tokens it has each token's window as a list,
and a `Compression` for each type of layer. A model makes it once for all its layers.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import create_compression_mask

from cann_ops_tilelang.integrations.transformers._dsa.groups import Groups, groups_of
from cann_ops_tilelang.integrations.transformers._dsa.keywords import cache_of, tokens_of
from cann_ops_tilelang.integrations.transformers._dsa.roles import CALL
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows, first_keys

SLIDING, CSA = "sliding_attention", "compressed_sparse_attention"
COUNTS, WINDOW = "compression", "window"
_NEVER = torch.iinfo(torch.int32).max

Angles = tuple[Tensor, Tensor]


class Compression(NamedTuple):
    """A compressor's mask. It finds for itself the angles that are None."""

    groups: Groups
    entry_angles: Angles | None = None
    token_angles: Angles | None = None


def create_masks_for_generate(
    config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, cache: Any, **_: Any
) -> dict[str, Any]:
    """Only the counts, whose shape is fixed with a static cache."""
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(
            f"after {CALL}, attention_mask must be [batch, tokens] or None, got "
            f"{list(attention_mask.shape)}"
        )
    layer = next((at for at, kind in enumerate(config.layer_types) if kind != SLIDING), 0)
    return {COUNTS: create_compression_mask(config, inputs_embeds, attention_mask, cache, layer)}


def prepare(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the stock model's `forward`, with our masks."""
    if keywords.get("input_ids") is None and keywords.get("inputs_embeds") is None:
        return keywords  # for the stock model to refuse
    config, tokens, cache = model.config, tokens_of(keywords), cache_of(keywords)
    masks, position_ids = keywords.get("attention_mask"), keywords.get("position_ids")
    if not isinstance(masks, dict):
        masks = create_masks_for_generate(config, tokens, masks, cache)
    rows = marked_rows(counts_in(masks), tokens.shape[1], position_ids, keywords)
    masks = masks_of(config, config.layer_types, rows, cache)
    # The frequencies of these two follow the positions that each module has seen.
    if model.rotary_emb.rope_type["compress"] not in ("dynamic", "longrope"):
        for kind, mask in list(masks.items()):
            if isinstance(mask, Compression):
                positions = mask.groups.positions.float()
                angles = model.rotary_emb(positions, position_ids=positions, layer_type="compress")
                masks[kind] = Compression(mask.groups, angles)
    if position_ids is None and rows.position_ids is not None:
        starts, ends = rows.windows(rows.mask.shape[1])
        position_ids = (ends - starts - 1).clamp(min=0).long()
    return keywords | {"attention_mask": masks, "position_ids": position_ids}


def counts_in(masks: Mapping[str, Any]) -> Tensor:
    if COUNTS not in masks:
        raise ValueError(
            f"after {CALL}, a dictionary of masks needs the key {COUNTS!r}, got {list(masks)}: "
            "call it on the whole model, and pass that a mask of [batch, tokens]"
        )
    return masks[COUNTS]


def marked_rows(
    counts: Tensor, length: int, position_ids: Tensor | None, keywords: Mapping[str, Any]
) -> Rows:
    """Rows whose positions mark the documents. `cu_seq_lens_q` counts through the batch."""
    if (offsets := keywords.get("cu_seq_lens_q")) is None:
        return Rows(counts, position_ids, length)
    tokens = torch.arange(len(counts) * length, device=counts.device)
    documents = torch.searchsorted(offsets.to(tokens), tokens, right=True)
    # These fall where the document changes, and rise everywhere else.
    return Rows(counts, (tokens - documents * length).view(-1, length), length)


def masks_of(
    config: Any, layer_types: Collection[str], rows: Rows, cache: Any, layer: int = 0
) -> dict[str, Any]:
    """Before that `layer` has added this call's tokens to the cache."""
    capacity = rows.length if cache is None else cache.get_mask_sizes(rows.length, layer)[0]
    masks: dict[str, Any] = {WINDOW: _window(rows, config.sliding_window, capacity)}
    for kind in layer_types:
        if kind != SLIDING and kind not in masks:
            masks[COUNTS] = rows.mask
            masks[kind] = Compression(groups_of(rows, config.compress_rates[kind], kind == CSA))
    return masks


def _window(rows: Rows, size: int, capacity: int) -> Tensor:
    """int32 `[batch, tokens, size]`: places through the batch among the keys that the cache gives.

    As in the stock code, padding takes up room in a window.
    """
    counts, span = rows.mask, rows.length + size - 1
    recent = counts[:, -span - 1 :].int().clamp(min=0)
    recent = pad(recent, (span + 1 - recent.shape[1], 0))
    first = first_keys(recent[:, :1], counts.shape[1])
    ranks = (recent[:, 1:] + first) * (recent.diff() > 0)  # from 1, through the batch
    starts, ends = rows.windows(counts.shape[1])
    is_seen = ranks.unfold(1, size, 1) > starts.where(ends > starts, _NEVER)[..., None]

    # A static cache that is not yet full has its keys in front.
    filled = (counts[:, :1].int() + (counts.shape[1] - 1)).clamp(max=capacity)
    places = torch.arange(-span, 0, dtype=torch.int32, device=counts.device)
    places = places + (filled + first_keys(filled, capacity))
    return places.unfold(1, size, 1).where(is_seen, -1).contiguous()
