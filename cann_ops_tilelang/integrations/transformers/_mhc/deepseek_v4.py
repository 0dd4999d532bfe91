"""DeepSeek-V4, whose layer hands no picks on, and whose MLP may route by token."""

from typing import Any

from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from cann_ops_tilelang import mhc_post
from cann_ops_tilelang.integrations.transformers._classes import renamed_cache
from cann_ops_tilelang.integrations.transformers._mhc.connections import Connection, Head
from cann_ops_tilelang.integrations.transformers._mhc.layers import Layer


class DeepseekV4HyperConnection(Connection, stock.DeepseekV4HyperConnection):
    pass


class DeepseekV4HyperHead(Head, stock.DeepseekV4HyperHead):
    pass


class DeepseekV4DecoderLayer(Layer, stock.DeepseekV4DecoderLayer):
    stock_norm = stock.DeepseekV4RMSNorm

    @renamed_cache
    def forward(
        self,
        hidden_states: Tensor,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        position_embeddings: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        x, streams = self.before_attention(hidden_states)
        x, _ = self.self_attn(
            hidden_states=x,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            position_embeddings=position_embeddings,
            **kwargs,
        )
        x, streams = self.before_mlp(x, streams)
        return mhc_post(self.mlp(x, input_ids=input_ids), *streams)


SUBCLASSES = DeepseekV4HyperConnection, DeepseekV4HyperHead, DeepseekV4DecoderLayer
