"""Dots 3 Note: a gate on each head, scaled latents, and sliding layers that keep the stock code."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.models.dots3_note import modeling_dots3_note as stock

from cann_ops_tilelang.integrations.transformers._dsa.attention import LatentLayer
from cann_ops_tilelang.integrations.transformers._dsa.indexer import TokenIndexer
from cann_ops_tilelang.integrations.transformers._dsa.keywords import (
    cache_of,
    rows_to_unpack,
    tokens_of,
)
from cann_ops_tilelang.integrations.transformers._dsa.roles import Options

_STOCK_MASKS = {
    "full_attention": create_causal_mask,
    "sliding_attention": create_sliding_window_causal_mask,
}


def _with_documents_in_masks(decoder: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """The stock masks keep documents apart only in a call without a cache and without a mask."""
    config, mask, cache = decoder.config, keywords.get("attention_mask"), cache_of(keywords)
    if isinstance(mask, dict) or (rows := rows_to_unpack(config, keywords)) is None:
        return keywords
    past = 0 if cache is None else cache.get_seq_length()
    places = torch.arange(rows.length, device=rows.mask.device) + past
    firsts = (places * rows.later_documents()).cummax(1).values

    def in_document(row: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key >= firsts[row, query - past]

    shape, dtype = (*firsts.shape, 0), decoder.norm.weight.dtype
    embeddings = tokens_of(keywords).new_empty(shape, dtype=dtype)
    masks = {
        kind: create(config, embeddings, mask, cache, and_mask_function=in_document)
        for kind, create in _STOCK_MASKS.items()
        if kind in config.layer_types
    }
    return keywords | {"attention_mask": masks | {"indexed_attention": rows.mask}}


class Dots3NoteTextAttention(LatentLayer, stock.Dots3NoteTextAttention):
    gate_projection = "g_proj"
    prepare = staticmethod(_with_documents_in_masks)

    @classmethod
    def replaces(cls, module: Any) -> bool:
        return module.indexer is not None

    @classmethod
    def check(cls, module: Any, options: Options) -> None:
        super().check(module, options)
        for kind in _STOCK_MASKS:
            if kind in module.config.layer_types:
                options.refuse_context_parallel(f"dots3_note, whose {kind} keeps the stock code")

    def query_inputs(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        q_resid = self.q_a_layernorm(self.q_a_proj(hidden)) * self.q_lora_scale
        return q_resid, q_resid

    def new_keys(
        self: Any, latent: Tensor, rope: Tensor, angles: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        normed = self.k_rope_only_layernorm(rope)
        latent, rope = super().new_keys(latent, normed, angles)
        return latent * self.kv_lora_scale, rope.to(normed.dtype)  # The angles are FP32.


class Dots3NoteTextIndexer(TokenIndexer, stock.Dots3NoteTextIndexer):
    compact = staticmethod(stock.prepare_indexer_keys)


SUBCLASSES = Dots3NoteTextAttention, Dots3NoteTextIndexer
