"""The stock indexers' arguments, cache and result, with `hisa_indexer` in place of their scores."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm
from transformers.utils.deprecation import deprecate_kwarg

from cann_ops_tilelang import hisa_indexer, quantize_fp8
from cann_ops_tilelang.integrations.transformers._dsa.chunks import in_chunks, place
from cann_ops_tilelang.integrations.transformers._dsa.hadamard import hadamard
from cann_ops_tilelang.integrations.transformers._dsa.rope import half_angles, rotated
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows, rows_of
from cann_ops_tilelang.integrations.transformers._dsa.training.targets import Operands


class _Fp8Indexer:
    block_topk: int | None
    k_block_size: int
    candidate_topk: int | None
    _interleaved_rope: bool

    @torch.no_grad()
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self: Any,
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        position_ids: Tensor | None = None,
        **keywords: Any,
    ) -> Tensor:
        """int32 `[batch, tokens, index_topk]` places in each sequence's cache, then -1."""
        rows = rows_of(hidden_states, attention_mask, position_ids, keywords)
        angles = half_angles(position_embeddings)
        k = rows.gather(self._keys(hidden_states, angles))
        k = deepseek.prepare_indexer_keys(k, rows.mask, **keywords)
        if cache is not None:
            k = cache.update_compressed_states(k, self.layer_idx, rows.mask, rows.length)
        keys = quantize_fp8(hadamard(k.flatten(0, 1)))

        (starts, ends), places = rows.windows(k.shape[1]), rows.places(k.shape[1])
        offsets = None
        if self.block_topk is not None:
            # Blocks start with each sequence, so that its picks don't depend on its neighbours. One
            # that is too short to be among these keeps all its blocks, wherever they start.
            offsets = starts[:, :: (self.block_topk - 1) * self.k_block_size].flatten()
        weights = self._weights(hidden_states)
        q_of_chunk, q_of_all = place(self.wq_b, q_resid)

        def pick(
            weights: Tensor, queries: Tensor, cos: Tensor, sin: Tensor, start: Tensor, end: Tensor
        ) -> Tensor:
            q = self._with_rope(q_of_chunk(queries), cos, sin)
            q, q_scale = quantize_fp8(hadamard(q.flatten(0, 1)))
            ranks = hisa_indexer(
                q,
                *keys,
                weights.flatten(0, 1) * q_scale,
                start.flatten(),
                end.flatten(),
                offsets,
                k_block_size=self.k_block_size,
                block_topk=self.block_topk,
                topk_tokens=self.index_topk,
                candidate_topk=self.candidate_topk,
            ).unflatten(0, start.shape)
            return places[ranks + start[..., None]].masked_fill_(ranks < 0, -1)

        windows = rows.own(starts), rows.own(ends)
        return in_chunks(pick, weights, q_of_all(q_resid), *angles, *windows)

    def operands(
        self: Any,
        hidden: Tensor,
        q_resid: Tensor,
        angles: list[Tensor],
        rows: Rows,
        dtype: torch.dtype,
    ) -> Operands:
        """Those of its loss, unrounded. Their gradients reach its own weights and no others."""
        hidden, q_resid = hidden.detach(), q_resid.detach()
        # Autocast may have kept the copies that `forward` made of the weights, without a graph.
        torch.clear_autocast_cache()
        q_of_chunk, q_of_all = place(self.wq_b, q_resid)

        def queries(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return self._with_rope(q_of_chunk(x), cos, sin).to(dtype)

        return Operands(
            q=in_chunks(queries, q_of_all(q_resid), *angles),
            k=rows.gather(self._keys(hidden, angles).to(dtype)),
            weights=self._weights(hidden).float() * (self.n_heads * self.head_dim) ** -0.5,
        )

    def _keys(self: Any, hidden: Tensor, angles: list[Tensor]) -> Tensor:
        return self._with_rope(self.k_norm(self.wk(hidden)), *angles).squeeze(2)

    def _weights(self: Any, hidden: Tensor) -> Tensor:
        """Without the stock code's two positive factors, which change no ranking."""
        return self.weights_proj(hidden.to(self.weights_proj.weight.dtype))

    def _with_rope(self: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rope, rest = x.unflatten(2, (-1, self.head_dim)).tensor_split([self.qk_rope_head_dim], 3)
        return torch.cat((*rotated(rope, cos, sin, interleaved=self._interleaved_rope), rest), 3)


class DeepseekV32Fp8Indexer(_Fp8Indexer, deepseek.DeepseekV32Indexer):
    _interleaved_rope = False


class GlmMoeDsaFp8Indexer(_Fp8Indexer, glm.GlmMoeDsaIndexer):
    _interleaved_rope = True
