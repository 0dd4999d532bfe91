"""Mistral Large 4: layers without RoPE, shared keys, and queries that grow with the position."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.mistral_large4 import modeling_mistral_large4 as stock

from cann_ops_tilelang.integrations.transformers._classes import renamed_cache
from cann_ops_tilelang.integrations.transformers._dsa.attention import Call, LatentLayer
from cann_ops_tilelang.integrations.transformers._dsa.indexer import TokenIndexer
from cann_ops_tilelang.integrations.transformers._dsa.roles import CALL
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows

_SHARED = "shared_kv_states"


class MistralLarge4TextAttention(LatentLayer, stock.MistralLarge4TextAttention):
    query_projection = "q_proj"

    @renamed_cache
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        shared_kv_states: Any,
        position_ids: Tensor,
        cache: Any = None,
        prev_topk_indices: Tensor | None = None,
        **keywords: Any,
    ) -> tuple[Tensor, None, Tensor | None]:
        inputs = position_embeddings if self.use_rope else None, attention_mask, cache, position_ids
        call = Call(hidden_states, *inputs, keywords | {_SHARED: shared_kv_states})
        out, picks = self.attend(call, prev_topk_indices)
        return out, None, picks

    def query_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, hidden

    def query_factors(self: Any, call: Call, dtype: torch.dtype) -> Tensor:
        return _factors(self.softmax_scaling, call.hidden, call.position_ids, dtype)

    def keys(self: Any, call: Call, angles: list[Tensor], rows: Rows) -> tuple[Tensor, ...]:
        shared, name = call.keywords[_SHARED], self._name_of_keys(call)
        if not self.is_kv_shared_layer:
            keys = super().keys(call, angles, rows)
            if self.store_full_length_kv:
                shared[name] = keys
                if not torch.is_grad_enabled():
                    shared[f"{name} without a graph"] = ()
            return keys
        if torch.is_grad_enabled() and f"{name} without a graph" in shared:
            raise ValueError(
                f"after {CALL}, layers that share keys need use_reentrant=False for checkpointing, "
                "got True: their gradient would not reach the layer that made the keys"
            )
        return shared[name]

    def _name_of_keys(self: Any, call: Call) -> str:
        """A layer takes the latest of its kind, so with a cache those can replace the others.

        But by the time that checkpointing recomputes a layer, later layers have stored theirs.
        """
        kind = "rope" if self.use_rope else "nope"
        if call.cache is not None:
            return kind
        sources, with_rope = self.config.kv_source_layers, self.config.no_rope_layers
        stores = {source for index, source in enumerate(sources) if source != index}
        own = [x for x in stores if x <= self.layer_idx and with_rope[x] == self.use_rope]
        return f"{kind} {max(own)}" if own else kind


class MistralLarge4TextIndexer(TokenIndexer, stock.MistralLarge4TextIndexer):
    compact = staticmethod(stock.prepare_indexer_keys)

    def query_inputs(self: Any, q_resid: Tensor, position_ids: Any) -> tuple[Tensor, Tensor]:
        x = self.q_input_norm(q_resid)
        return x, _factors(self.softmax_scaling, x, position_ids, x.dtype)


def _factors(scaling: Any, hidden: Tensor, position_ids: Any, dtype: torch.dtype) -> Tensor:
    """What it makes of queries that are one 1, as ours come in chunks."""
    ones = hidden.new_ones(*hidden.shape[:2], 1, 1, dtype=dtype)
    return scaling(ones, position_ids, head_dim_first=False)


SUBCLASSES = MistralLarge4TextAttention, MistralLarge4TextIndexer
