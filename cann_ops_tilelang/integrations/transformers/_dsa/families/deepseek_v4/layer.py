"""The stock attention layer's arguments, cache and result."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from cann_ops_tilelang._torch.arguments import attention_dtypes, require_one_of, require_range
from cann_ops_tilelang.attention.mla import contract as mla
from cann_ops_tilelang.attention.mla.cache import has_kernel_limits
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM
from cann_ops_tilelang.attention.norm_rope.contract import MAX_DIM
from cann_ops_tilelang.integrations.transformers import _refusals
from cann_ops_tilelang.integrations.transformers._classes import must_be_called, renamed_cache
from cann_ops_tilelang.integrations.transformers._dsa.chunks import Stage, is_short, place
from cann_ops_tilelang.integrations.transformers._dsa.families.deepseek_v4 import masks as masking
from cann_ops_tilelang.integrations.transformers._dsa.families.deepseek_v4.attention import (
    Attention,
    Keys,
    to_all,
    to_picks,
    to_window,
)
from cann_ops_tilelang.integrations.transformers._dsa.families.deepseek_v4.steps import (
    normed,
    rotated,
    whole_or_in_chunks,
)
from cann_ops_tilelang.integrations.transformers._dsa.latent import kernel_dtype
from cann_ops_tilelang.integrations.transformers._dsa.roles import (
    CALL,
    Layer,
    Options,
)
from cann_ops_tilelang.integrations.transformers._dsa.training.step import STEP


class _Queries(NamedTuple):
    source: Tensor  # [batch, tokens, ...]
    of_chunk: Callable[..., Tensor]  # from a chunk of it, and its angles


class DeepseekV4Attention(Layer, stock.DeepseekV4Attention):
    prepare = staticmethod(masking.prepare)
    masks_for_generate = staticmethod(masking.create_masks_for_generate)

    @classmethod
    def check(cls, module: Any, options: Options) -> None:
        options.refuse_context_parallel("deepseek_v4, whose keys are compressed")
        prefix = f"for {CALL},"
        require_range(f"{prefix} num_attention_heads", module.num_heads, 1, mla.MAX_HEADS)
        require_range(f"{prefix} sliding_window", module.sliding_window, 2, mla.MAX_INDICES)
        require_range(f"{prefix} head_dim", module.head_dim, 2, MAX_DIM)
        if has_kernel_limits(module.sinks):
            require_one_of(f"{prefix} on an accelerator, head_dim", module.head_dim, [LATENT_DIM])

    @renamed_cache
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        attention_mask: dict[str, Any],
        cache: Any = None,
        **keywords: Any,
    ) -> tuple[Tensor, None]:
        self.check_call(keywords)
        if not getattr(self.config, "is_causal", True):
            raise ValueError(f"is_causal must be True after {CALL}, got False")
        hidden, masks = hidden_states, attention_mask
        if masking.WINDOW not in masks:  # The model around this layer is the stock one.
            counts = masking.counts_in(masks)
            rows = masking.marked_rows(counts, hidden.shape[1], position_ids, keywords)
            masks = masking.masks_of(self.config, [self.layer_type], rows, cache, self.layer_idx)
        angles = position_embeddings[self.rope_layer_type]
        q_latent = normed(self.q_a_norm, self.q_a_proj(hidden))
        _refusals.check_dtype(CALL, q_latent, attention_dtypes(q_latent))
        dtype = kernel_dtype(q_latent)

        recent = normed(self.kv_norm, self.kv_proj(hidden))
        recent = rotated(recent[:, :, None], *angles).transpose(1, 2)
        if cache is not None:
            recent = cache.update(recent, recent, self.layer_idx, kwargs=keywords)[0]
        # The device can work on these while the host launches the compressors' small kernels.
        queries = self._queries(q_latent, angles)
        recent = recent.flatten(0, 2).to(dtype)
        keys = Keys(recent, masks[masking.WINDOW], self.sinks.float(), self.scaling)
        if self.compressor is None:
            return self._attend(to_window(keys), queries, angles, False)[0], None

        groups, entry_angles, _ = masks[self.layer_type]
        mask, indexer = masking.Compression(groups, entry_angles, angles), self.compressor.indexer
        entries, picks = self.compressor(hidden, q_latent, position_ids, mask, cache, **keywords)
        entries = entries.squeeze(1).to(dtype)
        attention = (
            to_all(keys, entries, groups) if picks is None else to_picks(keys, entries, picks)
        )
        if indexer is None or (step := keywords.get(STEP)) is None:
            return self._attend(attention, queries, angles, False)[0], None

        assert attention.target is not None
        out, *parts = self._attend(attention, queries, angles, True)
        inputs = hidden, q_latent, position_ids, mask, dtype
        target = attention.target(*parts)
        out = step.learn(self, out, target, lambda: indexer.operands(*inputs), groups.real.sum)
        return out, None

    def _attend(
        self: Any,
        attention: Attention,
        queries: _Queries,
        angles: masking.Angles,
        with_target: bool,
    ) -> tuple[Tensor, ...]:
        """The layer's result, and then the parts of the attention's target, if asked for."""
        out_of_chunk, out_of_all = self._output(queries.source)

        def attend(x: Tensor, cos: Tensor, sin: Tensor, *lists: Tensor) -> tuple[Tensor, ...]:
            q = queries.of_chunk(x, cos, sin).flatten(0, 1).to(kernel_dtype(x))
            out, target = attention.attend(q, *(each.flatten(0, 1) for each in lists))
            # The values are the keys, so the result is rotated as they are.
            out = out.unflatten(0, x.shape[:2]).to(x.dtype)
            out = rotated(out, cos, sin, inverse=True, overwrite=True)
            out = out_of_chunk(out.view(*x.shape[:2], self.config.o_groups, -1))
            if not with_target:
                return (out,)
            self.check_all_heads(q.shape[1])
            # The target comes last, since a recomputation stops at the last tensor that is saved.
            return out, *(part.unflatten(0, x.shape[:2]) for part in target())

        out, *parts = whole_or_in_chunks(
            attend, queries.source, *angles, *attention.lists, recompute=True
        )
        return out_of_all(out), *parts

    def _queries(self: Any, q_latent: Tensor, angles: masking.Angles) -> _Queries:
        norm, heads = self.q_b_norm, (-1, self.head_dim)
        if type(norm) is not stock.DeepseekV4UnweightedRMSNorm or must_be_called(norm):
            q = self.q_b_proj(q_latent).unflatten(2, heads)
            return _Queries(norm(q.transpose(1, 2)).transpose(1, 2), rotated)
        of_chunk, of_all = place(self.q_b_proj, q_latent)

        def queries(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return rotated(of_chunk(x).unflatten(2, heads), cos, sin, eps=norm.variance_epsilon)

        if is_short(q_latent):
            return _Queries(queries(of_all(q_latent), *angles), lambda q, *_: q)
        return _Queries(of_all(q_latent), queries)

    def _output(self: Any, tokens: Tensor) -> tuple[Stage, Stage]:
        """As `place` does, for the two projections in a row."""
        a_of_chunk, a_of_all = place(self.o_a_proj, tokens)
        if a_of_all is self.o_a_proj:
            return a_of_chunk, lambda x: self.o_b_proj(a_of_all(x).flatten(2))
        b_of_chunk, b_of_all = place(self.o_b_proj, tokens)
        return lambda x: b_of_chunk(a_of_chunk(x).flatten(2)), b_of_all
