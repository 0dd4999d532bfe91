"""The stock attention layers' arguments, cache and result, computed in latent space.

`kv_b_proj` expands a latent key to a key and a value for each head. Here its first half moves to
the queries and its second to the results, so that the cache is read as it lies.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.masking_utils import build_selection_mask
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm
from transformers.utils.deprecation import deprecate_kwarg

from cann_ops_tilelang import sparse_mla
from cann_ops_tilelang._torch.arguments import attention_dtypes
from cann_ops_tilelang.integrations.transformers import _refusals
from cann_ops_tilelang.integrations.transformers._config import attention_of
from cann_ops_tilelang.integrations.transformers._dsa.chunks import in_chunks, place
from cann_ops_tilelang.integrations.transformers._dsa.projections import (
    affine_map,
    lora_variants,
    obstacle,
)
from cann_ops_tilelang.integrations.transformers._dsa.rope import half_angles, rotated

CALL = "enable_dsa"


class _Attention(NamedTuple):
    """Two steps for a chunk, so that its projected queries are freed before it attends."""

    queries: Callable[[Tensor, Tensor], Tensor]  # from their parts without RoPE and with it
    attend: Callable[[Tensor, Tensor], Tensor]  # from them and the picks to `o_proj`'s input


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
        inputs = hidden_states, position_embeddings, attention_mask, cache, position_ids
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
        inputs = hidden_states, position_embeddings, attention_mask, cache, position_ids
        out, picks = _forward(self, *inputs, prev_topk_indices, keywords)
        return out, None, picks


def _forward(
    layer: Any,
    hidden: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    mask: Tensor,
    cache: Any,
    position_ids: Tensor | None,
    picks: Tensor | None,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    _refusals.check_outputs(CALL, layer.config, keywords)
    _refusals.check_dropout(CALL, layer.attention_dropout if layer.training else 0)
    _refusals.check_whole_sequences(CALL, attention_of(layer.config))
    has_matrix = _has_matrix(layer.kv_b_proj)
    compressed = layer.kv_a_proj_with_mqa(hidden)
    _refusals.check_dtype(CALL, compressed, attention_dtypes(compressed))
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
            position_ids=position_ids,
            **keywords,
        )
    if picks is None:
        raise ValueError(f"layer {layer.layer_idx} has no indexer, and no earlier layer has one")

    attention = (_in_latent_space if has_matrix else _with_expanded_keys)(layer, latent, rope)
    q_of_chunk, q_of_all = place(layer.q_b_proj, hidden)
    out_of_chunk, out_of_all = place(layer.o_proj, hidden)

    def queries(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q = q_of_chunk(x).unflatten(2, (-1, layer.qk_head_dim))
        q_nope, q_rope = q.tensor_split([layer.qk_nope_head_dim], 3)
        return attention.queries(q_nope, torch.cat(rotated(q_rope, cos, sin), 3))

    def attend(x: Tensor, cos: Tensor, sin: Tensor, picks: Tensor) -> Tensor:
        return out_of_chunk(attention.attend(queries(x, cos, sin), picks))

    return out_of_all(in_chunks(attend, q_of_all(q_latent), *angles, picks)), picks


def _has_matrix(kv_b_proj: Any) -> bool:
    if (cause := obstacle(kv_b_proj)) is None:
        return True
    if "ALoraLinearVariant" in lora_variants(kv_b_proj):
        raise ValueError(
            f"kv_b_proj must not have activated LoRA after {CALL}, got it: that adapter can't find "
            "its tokens among the cached keys, and fails on them in the stock code too"
        )
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"kv_b_proj {cause}, so {CALL} can't take it for a matrix. Such a layer expands its "
            "keys and attends under a mask as the stock code does, which is slower",
            stacklevel=1,
        )
    return False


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


def _in_latent_space(layer: Any, latent: Tensor, rope: Tensor) -> _Attention:
    widths = [layer.qk_nope_head_dim, layer.v_head_dim]
    matrix, bias = affine_map(layer.kv_b_proj, latent)
    to_keys, to_values = matrix.unflatten(1, (-1, sum(widths))).split(widths, 2)
    to_keys, to_values = to_keys.permute(1, 2, 0), to_values.transpose(0, 1)
    batch, capacity, width = latent.shape
    first_slots = torch.arange(0, batch * capacity, capacity, device=latent.device)[:, None]
    latent, rope = _for_the_kernels(latent), _for_the_kernels(rope)

    def queries(q_nope: Tensor, q_rope: Tensor) -> Tensor:
        q_nope, q_rope = q_nope.flatten(0, 1), q_rope.flatten(0, 1)
        q = q_nope.new_empty(*q_rope.shape[:2], width + q_rope.shape[2])
        q[..., width:] = q_rope
        # Straight into place: to join the parts afterwards would take longer than this product.
        q[..., :width].transpose(0, 1).baddbmm_(q_nope.transpose(0, 1), to_keys, beta=0)
        return _for_the_kernels(q)

    def attend(q: Tensor, picks: Tensor) -> Tensor:
        out = sparse_mla(
            q,
            latent,  # a page for each sequence
            picks.flatten(0, 1),
            layer.scaling,
            rope=rope,
            offsets=first_slots.expand(picks.shape[:2]).flatten(),
            value_dim=width,
        )
        values = (out.to(matrix.dtype).transpose(0, 1) @ to_values).transpose(0, 1)
        if bias is not None:  # That of the keys moves all of a query's scores alike.
            values = values + bias.unflatten(0, (-1, sum(widths)))[:, widths[0] :]
        return values.reshape(*picks.shape[:2], -1)

    return _Attention(queries, attend)


def _for_the_kernels(x: Tensor) -> Tensor:
    return x.bfloat16() if x.dtype == torch.float16 else x


def _with_expanded_keys(layer: Any, latent: Tensor, rope: Tensor) -> _Attention:
    """The stock code's call of `kv_b_proj`, and its dense attention under a mask of the picks."""
    keys, values = layer.expand_kv(latent[:, None], rope[:, None])

    def queries(q_nope: Tensor, q_rope: Tensor) -> Tensor:
        return torch.cat((q_nope, q_rope.to(q_nope.dtype)), 3).transpose(1, 2)

    def attend(q: Tensor, picks: Tensor) -> Tensor:
        mask = build_selection_mask(picks, keys.shape[2])[:, None]
        out = scaled_dot_product_attention(q, keys, values, mask, scale=layer.scaling)
        return out.transpose(1, 2).flatten(2)

    return _Attention(queries, attend)
