"""DeepSeek-V3.2's attention layer, with the stock arguments, cache and result."""

import warnings
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import FLOAT_DTYPES, attention_dtypes, require_range
from cann_ops_tilelang.attention.mla import contract as mla
from cann_ops_tilelang.attention.mla.cache import has_kernel_limits
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM
from cann_ops_tilelang.integrations.transformers import _refusals
from cann_ops_tilelang.integrations.transformers._classes import renamed_cache
from cann_ops_tilelang.integrations.transformers._dsa.chunks import in_chunks, place
from cann_ops_tilelang.integrations.transformers._dsa.expanded import Dense, under_picks
from cann_ops_tilelang.integrations.transformers._dsa.latent import (
    Attention,
    in_latent_space,
    kernel_dtype,
)
from cann_ops_tilelang.integrations.transformers._dsa.projections import (
    has_bias,
    lora_variants,
    obstacle,
)
from cann_ops_tilelang.integrations.transformers._dsa.roles import (
    CALL,
    Layer,
    Options,
)
from cann_ops_tilelang.integrations.transformers._dsa.rope import half_angles, rotated
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows, rows_of
from cann_ops_tilelang.integrations.transformers._dsa.training.step import STEP, Step
from cann_ops_tilelang.integrations.transformers._dsa.training.targets import SparseTarget, Target


class Call(NamedTuple):
    """A layer's arguments."""

    hidden: Tensor
    position_embeddings: tuple[Tensor, Tensor] | None
    mask: Tensor
    cache: Any
    position_ids: Tensor | None
    keywords: dict[str, Any]


class LatentLayer(Layer):
    """A family overrides the attributes, and the methods before `attend`, in which it differs."""

    query_projection: ClassVar[str] = "q_b_proj"
    # It maps the hidden states to the logits of a gate on each head's result, or on each column.
    gate_projection: ClassVar[str | None] = None

    @classmethod
    def check(cls, module: Any, options: Options) -> None:
        prefix = f"for {CALL},"
        require_range(f"{prefix} num_attention_heads", module.num_heads, 1, mla.MAX_HEADS)
        if module.kv_a_layernorm is None:  # Its keys are another layer's.
            return
        weight = module.kv_a_layernorm.weight  # never quantised
        if weight.dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"{CALL} needs a model in bfloat16, float16 or float32, got {weight.dtype}"
            )
        if has_kernel_limits(weight):
            prefix = f"{prefix} on an accelerator,"
            require_range(f"{prefix} kv_lora_rank", module.kv_lora_rank, 1, LATENT_DIM)
            require_range(f"{prefix} qk_rope_head_dim", module.qk_rope_head_dim, 0, ROPE_DIM)

    @classmethod
    def borrows_picks(cls, module: Any) -> bool:
        return module.indexer is None

    @renamed_cache
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        position_ids: Tensor | None = None,
        **keywords: Any,
    ) -> tuple[Any, ...]:
        inputs = hidden_states, position_embeddings, attention_mask, cache, position_ids
        return self.attend(Call(*inputs, keywords))[0], None

    def query_inputs(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """That of its own projection, and that of the indexer's."""
        q_resid = self.q_a_layernorm(self.q_a_proj(hidden))
        return q_resid, q_resid

    def split_queries(self: Any, projected: Tensor) -> tuple[Tensor, Tensor | None]:
        """By head, and the logits of a gate, if the projection makes them too."""
        return projected.unflatten(2, (-1, self.qk_head_dim)), None

    def query_factors(self, call: Call, dtype: torch.dtype) -> Tensor | None:
        """`[batch, tokens, heads, 1]`."""
        return None

    def sink_logits(self) -> Tensor | None:
        return None

    def new_keys(
        self: Any, latent: Tensor, rope: Tensor, angles: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The projection's two parts as the cache holds them, each `[batch, 1, tokens, width]`."""
        rope = torch.cat(rotated(rope[:, :, None], *angles), 3)
        return self.kv_a_layernorm(latent)[:, None], rope.transpose(1, 2)

    def keys(self: Any, call: Call, angles: list[Tensor], rows: Rows) -> tuple[Tensor, ...]:
        """The latent and the RoPE part of every key so far, each `[batch, keys, width]`."""
        projected = self.kv_a_proj_with_mqa(call.hidden)
        _refusals.check_dtype(CALL, projected, attention_dtypes(projected))
        parts = projected.split([self.kv_lora_rank, self.qk_rope_head_dim], 2)
        parts = self.new_keys(*parts, angles)
        if call.cache is not None:
            parts = call.cache.update(*parts, self.layer_idx, kwargs=call.keywords)
        # Under autocast, the norm and RoPE leave FP32.
        return tuple(rows.gather(part.squeeze(1).to(projected.dtype)) for part in parts)

    def sparse_target(self, picks: Tensor, mass: Tensor, rows: Rows) -> Target:
        return SparseTarget(picks, mass)

    def dense_target(self, dense: Dense, queries: Tensor, rows: Rows) -> Target:
        return dense.target(queries, with_lse=self.sink_logits() is not None)

    def attend(self: Any, call: Call, picks: Any = None) -> tuple[Tensor, Tensor | None]:
        """Its result and its picks. A layer without an indexer attends to those that it gets."""
        hidden, keywords = call.hidden, call.keywords
        self.check_call(keywords)
        step, rows = keywords.get(STEP), rows_of(hidden, call.mask, call.position_ids, keywords)
        has_matrix = _has_matrix(self, step)
        angles = half_angles(call.position_embeddings, hidden)
        latent, rope = self.keys(call, angles, rows)
        q_input, q_resid = self.query_inputs(hidden)
        inputs = hidden, q_input, self.query_factors(call, latent.dtype), angles

        target: Target | None = None
        if step is not None and step.dense:
            dense = Dense(self, latent, rope, rows, step)
            out, queries = _in_chunks(self, dense.attention(), *inputs, *dense.windows)
            target = self.dense_target(dense, queries, rows)
        else:
            if self.indexer is not None:
                picks = self.indexer(
                    hidden_states=hidden,
                    q_resid=q_resid,
                    position_embeddings=call.position_embeddings,
                    attention_mask=call.mask,
                    cache=call.cache,
                    position_ids=call.position_ids,
                    **keywords,
                )
            if picks is None:
                raise ValueError(
                    f"layer {self.layer_idx} has no indexer, and no earlier layer hands it picks"
                )
            with_mass = step is not None and step.needs_target(self)
            attention = (
                in_latent_space(self, latent, rope, with_mass)
                if has_matrix
                else under_picks(self, latent, rope)
            )
            out, *mass = _in_chunks(self, attention, *inputs, picks)
            if with_mass:
                target = self.sparse_target(picks, *mass, rows)

        if step is not None:
            given = hidden, q_resid, angles, call.position_ids, rows, kernel_dtype(latent)
            out = step.learn(
                self, out, target, lambda: self.indexer.operands(*given), rows.real_tokens
            )
        return out, picks


class SharingLayer(LatentLayer):
    """It hands its picks on to the next layer."""

    @renamed_cache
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
        out, picks = self.attend(Call(*inputs, keywords), prev_topk_indices)
        return out, None, picks


def _in_chunks(
    layer: Any,
    attention: Attention,
    hidden: Tensor,
    q_input: Tensor,
    factors: Tensor | None,
    angles: list[Tensor],
    *seen: Tensor,
) -> tuple[Tensor, ...]:
    """The layer's result, and then what the attention gives for a target, if anything."""
    q_of_chunk, q_of_all = place(getattr(layer, layer.query_projection), hidden)
    out_of_chunk, out_of_all = place(layer.o_proj, hidden)
    gate_input = None
    if layer.gate_projection is not None:
        gate_of_chunk, gate_of_all = place(getattr(layer, layer.gate_projection), hidden)
        gate_input = gate_of_all(hidden)

    def queries(x: Tensor, factors: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Any, Any]:
        q, logits = layer.split_queries(q_of_chunk(x))
        if factors is not None:
            q = q * factors
        q_nope, q_rope = q.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], 3)
        q = attention.queries(q_nope, torch.cat(rotated(q_rope, cos, sin), 3))
        return q, None if logits is None else logits.sigmoid()

    def attend(x: Tensor, gate_input: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
        q, gate = queries(x, *others[:3])
        values, target = attention.attend(q, *others[3:])
        del q  # The gate and `o_proj` can use its memory.
        values = values.unflatten(2, (-1, layer.v_head_dim))
        heads = values.shape[2]
        if gate_input is not None:
            gate = gate_of_chunk(gate_input).unflatten(2, (heads, -1)).sigmoid()
        values = (values if gate is None else values * gate).flatten(2)
        if target is None:
            return (out_of_chunk(values),)
        layer.check_all_heads(heads)
        # The target comes last, since a recomputation stops at the last tensor that is saved.
        return out_of_chunk(values), target()

    inputs = q_of_all(q_input), gate_input, factors, *angles, *seen
    out, *target = in_chunks(attend, *inputs, recompute=True)
    return out_of_all(out), *target


def _has_matrix(layer: Any, step: Step | None) -> bool:
    kv_b_proj = layer.kv_b_proj
    cause = obstacle(kv_b_proj)
    if cause is None and layer.sink_logits() is not None and has_bias(kv_b_proj):
        cause = "has a bias, in a layer with sinks"  # It would move the scores against the sink.
    if cause is None:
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
