"""Decoder layers that pass over their streams three times.

    streams -> mhc_pre -> attention -> mhc_post_pre -> MLP -> mhc_post -> streams

Each RMSNorm is part of the op before it. A layer still takes and returns whole streams, which is
what checkpointing, a `device_map` and `output_hidden_states` see.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from cann_ops_tilelang import mhc_post, mhc_post_pre, mhc_pre
from cann_ops_tilelang.integrations.transformers._classes import must_be_called, renamed_cache
from cann_ops_tilelang.integrations.transformers._mhc.connections import Connection


class Streams(NamedTuple):
    """What waits for a sublayer's output: the other arguments of `mhc_post`."""

    residual: Tensor
    post: Any
    comb: Tensor | None = None


class Layer(nn.Module):
    stock_norm: type[Any]  # a family's RMSNorm
    self_attn: Any
    mlp: Any
    attn_hc: Any
    ffn_hc: Any
    input_layernorm: Any
    post_attention_layernorm: Any

    def before_attention(self, residual: Tensor) -> tuple[Tensor, Streams]:
        connection, norm = self.attn_hc, self.input_layernorm
        if not self._can_fuse(connection, norm):
            return _as_modules(connection, norm, residual)
        x, post, comb, _ = mhc_pre(residual, **connection.arguments(), norm_weight=norm.weight)
        return x, Streams(residual, post, comb)

    def before_mlp(self, x: Tensor, streams: Streams) -> tuple[Tensor, Streams]:
        connection, norm = self.ffn_hc, self.post_attention_layernorm
        if not self._can_fuse(connection, norm):
            return _as_modules(connection, norm, mhc_post(x, *streams))
        residual, x, post, comb, _ = mhc_post_pre(
            x, *streams, **connection.arguments(), norm_weight=norm.weight
        )
        return x, Streams(residual, post, comb)

    def _can_fuse(self, connection: Any, norm: Any) -> bool:
        """A fused op reads the weights of both modules, and calls neither."""
        return (
            type(connection).forward is Connection.forward
            and type(norm) is self.stock_norm
            and norm.variance_epsilon == connection.input_norm.variance_epsilon
            and not (must_be_called(connection) or must_be_called(norm))
        )


def _as_modules(connection: nn.Module, norm: nn.Module, residual: Tensor) -> tuple[Tensor, Streams]:
    *weights, x = connection(residual)
    return norm(x), Streams(residual, *weights)


class IndexedLayer(Layer):
    """That of GLM-5.3 and HY-V4, which hands its indexer's picks on to the next layer."""

    @renamed_cache
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = False,
        position_embeddings: Any = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        x, streams = self.before_attention(hidden_states)
        kwargs |= {"hidden_states": x, "attention_mask": attention_mask, "cache": cache}
        if getattr(self, "block_type", None) == "linear_attention":
            x, picks = self.self_attn(**kwargs), None
        else:
            x, _, picks = self.self_attn(
                position_ids=position_ids,
                use_cache=use_cache,
                position_embeddings=position_embeddings,
                prev_topk_indices=prev_topk_indices,
                **kwargs,
            )
        x, streams = self.before_mlp(x, streams)
        return mhc_post(self.mlp(x), *streams), picks
