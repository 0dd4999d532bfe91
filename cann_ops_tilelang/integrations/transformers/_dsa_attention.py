"""The stock attention layers' arguments, cache and result, computed in latent space.

`kv_b_proj` expands a latent key to a key and a value for each head. Here its first half moves to
the queries and its second to the results, so that the cache is read as it lies.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm
from transformers.utils.deprecation import deprecate_kwarg

from cann_ops_tilelang import sparse_mla
from cann_ops_tilelang.integrations.transformers import _refusals
from cann_ops_tilelang.integrations.transformers._dsa_chunks import in_chunks
from cann_ops_tilelang.integrations.transformers._dsa_rope import half_angles, rotated

CALL = "enable_dsa"
DTYPES = torch.bfloat16, torch.float32  # the second on the CPU only


class DeepseekV32SparseAttention(deepseek.DeepseekV32Attention):
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        position_ids: Tensor | None = None,
        **keywords: Any,
    ) -> tuple[Tensor, None]:
        inputs = hidden_states, position_embeddings, attention_mask, cache
        return _forward(self, *inputs, None, keywords)[0], None


class GlmMoeDsaSparseAttention(glm.GlmMoeDsaAttention):
    """A layer without an indexer attends to the picks of an earlier one."""

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        position_ids: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
        **keywords: Any,
    ) -> tuple[Tensor, None, Tensor]:
        inputs = hidden_states, position_embeddings, attention_mask, cache
        out, picks = _forward(self, *inputs, prev_topk_indices, keywords)
        return out, None, picks


def _forward(
    layer: Any,
    hidden: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    mask: Tensor,
    cache: Any,
    picks: Tensor | None,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    _refusals.check_outputs(CALL, layer.config, keywords)
    _refusals.check_dropout(CALL, layer.attention_dropout if layer.training else 0)
    compressed = layer.kv_a_proj_with_mqa(hidden)
    _refusals.check_dtype(CALL, compressed, DTYPES if compressed.is_cpu else DTYPES[:1])
    angles = half_angles(position_embeddings)
    latent, rope = _keys(layer, compressed, angles, cache, keywords)

    q_latent = layer.q_a_layernorm(layer.q_a_proj(hidden))
    if layer.indexer is not None:
        picks = layer.indexer(
            hidden_states=hidden,
            q_resid=q_latent,
            position_embeddings=position_embeddings,
            attention_mask=mask,
            cache=cache,
            **keywords,
        )
    if picks is None:
        raise ValueError(f"layer {layer.layer_idx} has no indexer, and no earlier layer has one")

    to_keys, to_values = _expansion(layer, latent)
    batch, capacity, width = latent.shape
    first_slots = torch.arange(0, batch * capacity, capacity, device=latent.device)[:, None]

    def attend(q_latent: Tensor, cos: Tensor, sin: Tensor, picks: Tensor) -> Tensor:
        q = _queries(layer, q_latent, to_keys, cos, sin)
        out = sparse_mla(
            q,
            latent,  # a page for each sequence
            picks.flatten(0, 1),
            layer.scaling,
            rope=rope,
            offsets=first_slots.expand(picks.shape[:2]).flatten(),
            value_dim=width,
        )
        values = (out.transpose(0, 1) @ to_values).transpose(0, 1)
        return layer.o_proj(values.reshape(*picks.shape[:2], -1))

    return in_chunks(attend, q_latent, *angles, picks), picks


def _keys(
    layer: Any,
    compressed: Tensor,
    angles: list[Tensor],
    cache: Any,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """The latent and the RoPE part of every key so far, each `[batch, keys, width]`."""
    latent, rope = compressed.split([layer.kv_lora_rank, layer.qk_rope_head_dim], 2)
    latent = layer.kv_a_layernorm(latent)[:, None]
    rope = torch.cat(rotated(rope[:, :, None], *angles), 3).transpose(1, 2)
    if cache is not None:
        latent, rope = cache.update(latent, rope, layer.layer_idx, kwargs=keywords)
    # Under autocast, the norm and RoPE leave FP32.
    return latent.squeeze(1).to(compressed.dtype), rope.squeeze(1).to(compressed.dtype)


def _expansion(layer: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """`kv_b_proj` as `[heads, nope, latent]` for the queries and `[heads, latent, v]`.

    It is applied to an identity, as its `weight` is not its matrix if it is quantised, offloaded,
    sharded or under an adapter.
    """
    widths = [layer.qk_nope_head_dim, layer.v_head_dim]
    matrix = layer.kv_b_proj(torch.eye(like.shape[2], dtype=like.dtype, device=like.device))
    to_keys, to_values = matrix.unflatten(1, (-1, sum(widths))).split(widths, 2)
    return to_keys.permute(1, 2, 0), to_values.transpose(0, 1)


def _queries(layer: Any, q_latent: Tensor, to_keys: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`[batch * tokens, heads, latent + rope]`."""
    heads, nope, width = to_keys.shape
    given = layer.q_b_proj(q_latent).unflatten(2, (heads, -1))
    q = given.new_empty(given.shape[0] * given.shape[1], heads, width + layer.qk_rope_head_dim)
    q[..., width:] = torch.cat(rotated(given[..., nope:], cos, sin), 3).flatten(0, 1)
    # Straight into place: to join the parts afterwards would take longer than this product.
    by_head = given[..., :nope].flatten(0, 1).transpose(0, 1)
    q[..., :width].transpose(0, 1).baddbmm_(by_head, to_keys, beta=0)
    return q
