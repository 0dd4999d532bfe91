"""A.X-K2, in which one projection makes each head's query and its gate."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.axk2 import modeling_axk2 as stock

from cann_ops_tilelang.integrations.transformers._dsa.attention import LatentLayer
from cann_ops_tilelang.integrations.transformers._dsa.indexer import TokenIndexer


class AXK2Attention(LatentLayer, stock.AXK2Attention):
    query_projection = "q_gate_proj"

    def query_inputs(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        compressed = self.q_a_proj(hidden)
        q_resid = self.q_a_layernorm(compressed)
        return torch.cat((q_resid, compressed), 2), q_resid

    def split_queries(self: Any, projected: Tensor) -> tuple[Tensor, Tensor]:
        widths = [self.qk_head_dim, self.v_head_dim]
        q, logits = projected.unflatten(2, (-1, sum(widths))).split(widths, 3)
        return q, logits


class AXK2Indexer(TokenIndexer, stock.AXK2Indexer):
    compact = staticmethod(stock.prepare_indexer_keys)
    interleaved_rope = False


SUBCLASSES = AXK2Attention, AXK2Indexer
