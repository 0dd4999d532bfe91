"""The stock attention layers' arguments, cache and result."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm
from transformers.utils.deprecation import deprecate_kwarg

from cann_ops_tilelang._torch.arguments import attention_dtypes
from cann_ops_tilelang.integrations.transformers import _refusals
from cann_ops_tilelang.integrations.transformers._config import attention_of
from cann_ops_tilelang.integrations.transformers._dsa.chunks import in_chunks, place
from cann_ops_tilelang.integrations.transformers._dsa.expanded import Dense, under_picks
from cann_ops_tilelang.integrations.transformers._dsa.latent import (
    Attention,
    in_latent_space,
    kernel_dtype,
)
from cann_ops_tilelang.integrations.transformers._dsa.projections import lora_variants, obstacle
from cann_ops_tilelang.integrations.transformers._dsa.rope import half_angles, rotated
from cann_ops_tilelang.integrations.transformers._dsa.rows import rows_of
from cann_ops_tilelang.integrations.transformers._dsa.training.step import STEP, Step
from cann_ops_tilelang.integrations.transformers._dsa.training.targets import SparseTarget, Target

CALL = "enable_dsa"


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
    ) -> tuple[Tensor, None, Tensor | None]:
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
) -> tuple[Tensor, Tensor | None]:
    _check_call(layer, keywords)
    step, rows = keywords.get(STEP), rows_of(hidden, mask, position_ids, keywords)
    has_matrix = _has_matrix(layer.kv_b_proj, step)
    compressed = layer.kv_a_proj_with_mqa(hidden)
    _refusals.check_dtype(CALL, compressed, attention_dtypes(compressed))
    angles = half_angles(position_embeddings)
    latent, rope = map(rows.gather, _keys(layer, compressed, angles, cache, keywords))
    q_latent = layer.q_a_layernorm(layer.q_a_proj(hidden))

    target: Target | None = None
    if step is not None and step.dense:
        dense = Dense(layer, latent, rope, rows, step)
        out, queries = _attend(layer, dense.attention(), q_latent, angles, *dense.windows)
        target = dense.target(queries)
    else:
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
            raise ValueError(
                f"layer {layer.layer_idx} has no indexer, and no earlier layer has one"
            )
        with_mass = step is not None and step.needs_target(layer)
        attention = (
            in_latent_space(layer, latent, rope, with_mass)
            if has_matrix
            else under_picks(layer, latent, rope)
        )
        out, *mass = _attend(layer, attention, q_latent, angles, picks)
        if with_mass:
            target = SparseTarget(picks, *mass)

    if step is not None:
        inputs = hidden, q_latent, angles, rows, kernel_dtype(compressed)
        out = step.learn(layer, out, target, lambda: layer.indexer.operands(*inputs))
    return out, picks


def _attend(
    layer: Any, attention: Attention, q_latent: Tensor, angles: list[Tensor], *seen: Tensor
) -> tuple[Tensor, ...]:
    """The layer's result, and then what the attention gives for a target, if anything."""
    q_of_chunk, q_of_all = place(layer.q_b_proj, q_latent)
    out_of_chunk, out_of_all = place(layer.o_proj, q_latent)

    def queries(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        q = q_of_chunk(x).unflatten(2, (-1, layer.qk_head_dim))
        q_nope, q_rope = q.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], 3)
        return attention.queries(q_nope, torch.cat(rotated(q_rope, cos, sin), 3))

    def attend(x: Tensor, cos: Tensor, sin: Tensor, *seen: Tensor) -> tuple[Tensor, ...]:
        values, target = attention.attend(queries(x, cos, sin), *seen)
        if target is None:
            return (out_of_chunk(values),)
        _check_heads(layer, values.shape[2] // layer.v_head_dim)
        # The target comes last, since a recomputation stops at the last tensor that is saved.
        return out_of_chunk(values), target()

    out, *target = in_chunks(attend, q_of_all(q_latent), *angles, *seen, recompute=True)
    return out_of_all(out), *target


def _check_call(layer: Any, keywords: dict[str, Any]) -> None:
    _refusals.check_outputs(CALL, layer.config, keywords)
    _refusals.check_dropout(CALL, layer.attention_dropout if layer.training else 0)
    _refusals.check_whole_sequences(CALL, attention_of(layer.config))
    if keywords.get("token_indices") is not None:
        raise ValueError(f"token_indices must be None unless {CALL} has a context_parallel mesh")


def _check_heads(layer: Any, heads: int) -> None:
    """Each rank's copy of the indexer would learn from other heads."""
    if heads != layer.config.num_attention_heads:
        raise ValueError(
            f"train_indexer needs all {layer.config.num_attention_heads} heads on each rank, got "
            f"{heads}: it does not work with tensor parallelism"
        )


def _has_matrix(kv_b_proj: Any, step: Step | None) -> bool:
    if (cause := obstacle(kv_b_proj)) is None:
        return True
    if "ALoraLinearVariant" in lora_variants(kv_b_proj):
        raise ValueError(
            f"kv_b_proj must not have activated LoRA after {CALL}, got it: that adapter can't find "
            "its tokens among the cached keys, and fails on them in the stock code too"
        )
    if step is not None and not step.dense:
        raise ValueError(
            f"train_indexer='sparse' needs kv_b_proj as a matrix, got one that {cause}"
        )
    if step is None and not torch.compiler.is_compiling():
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
