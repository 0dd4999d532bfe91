"""The stock indexers' arguments, cache and result, with `hisa_indexer` in place of their scores.

Their mask counts each sequence's real tokens: its last entries are the counts before the first
query and after each. They keep the keys without the padding, so a key's place is its *rank*.
"""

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
        length, angles = hidden_states.shape[1], half_angles(position_embeddings)
        k = self._with_rope(self.k_norm(self.wk(hidden_states)), *angles)
        k = deepseek.prepare_indexer_keys(k.squeeze(2), attention_mask, **keywords)
        if cache is not None:
            k = cache.update_compressed_states(k, self.layer_idx, attention_mask, length)
        keys = quantize_fp8(hadamard(k.flatten(0, 1)))

        starts, ends = _windows(attention_mask, position_ids, length, k.shape[1])
        places = _places(attention_mask, k.shape[1])
        offsets = None
        if self.block_topk is not None:
            # Blocks start with each sequence, so that its picks don't depend on its neighbours. One
            # that is too short to be among these keeps all its blocks, wherever they start.
            offsets = starts[:, :: (self.block_topk - 1) * self.k_block_size].flatten()
        # The stock code has two more positive factors, which change no ranking.
        weights = self.weights_proj(hidden_states.to(self.weights_proj.weight.dtype))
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

        return in_chunks(pick, weights, q_of_all(q_resid), *angles, starts, ends)

    def _with_rope(self: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rope, rest = x.unflatten(2, (-1, self.head_dim)).tensor_split([self.qk_rope_head_dim], 3)
        return torch.cat((*rotated(rope, cos, sin, interleaved=self._interleaved_rope), rest), 3)


class DeepseekV32Fp8Indexer(_Fp8Indexer, deepseek.DeepseekV32Indexer):
    _interleaved_rope = False


class GlmMoeDsaFp8Indexer(_Fp8Indexer, glm.GlmMoeDsaIndexer):
    _interleaved_rope = True


def _windows(
    mask: Tensor, position_ids: Tensor | None, length: int, capacity: int
) -> tuple[Tensor, Tensor]:
    """The ranks that each query sees, counted through the batch. Padding sees none."""
    counts = torch.atleast_2d(mask)[:, -length - 1 :].int()
    before, after = counts[:, :-1], counts[:, 1:]
    if mask.dim() == 1:  # packed sequences, between which the counts skip a rank
        return ((after - 1) * (after > before + 1)).cummax(1).values, after
    first = torch.arange(0, len(counts) * capacity, capacity, dtype=torch.int32, device=mask.device)
    starts, real = first[:, None].expand_as(after), after - before
    ends = starts.addcmul(after, real)
    if position_ids is not None and length > 1:
        begins = _begins_document(position_ids.to(mask.device), before, after)
        starts = starts + (before * real * begins).cummax(1).values
    return starts, ends


def _begins_document(position_ids: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Whether a token's position is no higher than that of the call's last real token before it."""
    positions = position_ids.expand_as(after)
    previous = torch.searchsorted(after.contiguous(), before.contiguous())
    return (positions <= positions.gather(1, previous)) & (before > before[:, :1])


def _places(mask: Tensor, capacity: int) -> Tensor:
    """For each rank through the batch, the token of its sequence at which the count passes it.

    Negative counts in front stand for room in the cache, and for no token.
    """
    counts = torch.atleast_2d(mask)
    ranks = torch.arange(capacity, device=mask.device).expand(len(counts), -1).contiguous()
    return (torch.searchsorted(counts, ranks, right=True) + counts[:, :1] - 1).int().flatten()
