"""The stock compressor's and indexer's arguments and cache, on `compress_kv` and `hisa_indexer`.

As their mask, both take a `Compression` or the stock counts.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from cann_ops_tilelang._torch.arguments import require_range
from cann_ops_tilelang.attention.compressor.contract import MAX_RATIO, MIN_RATIO
from cann_ops_tilelang.integrations.transformers._classes import must_be_called, renamed_cache
from cann_ops_tilelang.integrations.transformers._dsa.chunks import place
from cann_ops_tilelang.integrations.transformers._dsa.families.deepseek_v4.masks import (
    Angles,
    Compression,
    marked_rows,
)
from cann_ops_tilelang.integrations.transformers._dsa.families.deepseek_v4.steps import (
    normed,
    rotated,
    whole_or_in_chunks,
)
from cann_ops_tilelang.integrations.transformers._dsa.groups import (
    groups_of,
    pooled,
)
from cann_ops_tilelang.integrations.transformers._dsa.roles import (
    CALL,
    Indexer,
    Options,
    Subclass,
)
from cann_ops_tilelang.integrations.transformers._dsa.rows import first_keys
from cann_ops_tilelang.integrations.transformers._dsa.training.step import STEP
from cann_ops_tilelang.integrations.transformers._dsa.training.targets import Operands


class DeepseekV4Compressor(Subclass, stock.DeepseekV4Compressor):
    @classmethod
    def check(cls, module: Any, options: Options) -> None:
        require_range(f"for {CALL}, compress_rates", module.compress_rate, MIN_RATIO, MAX_RATIO)

    @renamed_cache
    def forward(
        self: Any,
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Compression | Tensor,
        cache: Any = None,
        **keywords: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """The entries `[batch, 1, entries, D]`, and the picks, or None for all visible ones."""
        overlap, step = bool(self.overlap_groups), keywords.get(STEP)
        mask = _compression(self, hidden_states, position_ids, attention_mask, overlap, keywords)
        entries = _entries(self, "compressor", hidden_states, mask, overlap, cache)[:, None]
        if self.indexer is None or (step is not None and step.dense):
            return entries, None
        picks = self.indexer(hidden_states, q_residual, position_ids, mask, cache, **keywords)
        return entries, picks.int()


class DeepseekV4Indexer(Indexer, stock.DeepseekV4Indexer):
    @classmethod
    def check(cls, module: Any, options: Options) -> None:
        cls.check_sizes(module.num_heads, module.head_dim, module.index_topk, options)

    @torch.no_grad()
    @renamed_cache
    def forward(
        self: Any,
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Compression | Tensor,
        cache: Any = None,
        **keywords: Any,
    ) -> Tensor:
        """int32 `[batch, tokens, index_topk]` places among each row's entries, then -1."""
        mask = _compression(self, hidden_states, position_ids, attention_mask, True, keywords)
        groups, k = mask.groups, _entries(self, "indexer", hidden_states, mask, True, cache)
        starts = groups.starts + first_keys(groups.starts, k.shape[1])
        select = self.selector(k, starts, self.index_topk)
        angles = _angles(self, hidden_states, position_ids, mask.token_angles)
        q_of_chunk, q_of_all = place(self.q_b_proj, q_residual)

        def pick(x: Tensor, cos: Tensor, sin: Tensor, in_row: Tensor, *others: Tensor) -> Tensor:
            ranks = select(self._queries(q_of_chunk(x), cos, sin), *others)
            return (ranks + in_row[..., None]).masked_fill_(ranks < 0, -1)

        # The stock code's two positive factors change no ranking.
        others = self.scorer.weights_proj(hidden_states), starts, starts + groups.visible
        return whole_or_in_chunks(pick, q_of_all(q_residual), *angles, groups.starts, *others)

    def operands(
        self: Any,
        hidden: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        mask: Compression,
        dtype: torch.dtype,
    ) -> Operands:
        """Those of its loss, unrounded. Their gradients reach its own weights and no others."""
        hidden, q_residual, scorer = hidden.detach(), q_residual.detach(), self.scorer
        # Autocast may have kept the copies that `forward` made of the weights, without a graph.
        torch.clear_autocast_cache()
        angles = _angles(self, hidden, position_ids, mask.token_angles)
        q_of_chunk, q_of_all = place(self.q_b_proj, q_residual)

        def queries(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return self._queries(q_of_chunk(x), cos, sin).to(dtype)

        factor = scorer.softmax_scale * scorer.weights_scaling
        return Operands(
            q=whole_or_in_chunks(queries, q_of_all(q_residual), *angles),
            k=_entries(self, "indexer", hidden, mask, True, None).to(dtype),
            weights=scorer.weights_proj(hidden).float() * factor,
        )

    def _queries(self: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotated(x.unflatten(2, (-1, self.head_dim)), cos, sin)


def _compression(
    module: Any,
    hidden: Tensor,
    position_ids: Tensor,
    mask: Compression | Tensor,
    overlap: bool,
    keywords: dict[str, Any],
) -> Compression:
    if not isinstance(mask, Tensor):
        return mask
    rows = marked_rows(mask, hidden.shape[1], position_ids, keywords)
    return Compression(groups_of(rows, module.compress_rate, overlap))


def _angles(module: Any, like: Tensor, positions: Tensor, shared: Angles | None) -> Angles:
    if shared is None or must_be_called(module.rotary_emb):
        return module.rotary_emb(like, position_ids=positions, layer_type="compress")
    return shared


def _entries(
    module: Any, name: str, hidden: Tensor, mask: Compression, overlap: bool, cache: Any
) -> Tensor:
    """All so far, `[batch, entries, D]`. The cache keeps them and their tail under that `name`."""
    tail = None if cache is None else cache.get_compression_tail(module.layer_idx, name=name)
    states = torch.cat((module.kv_proj(hidden), module.gate_proj(hidden)), 2)
    entries, tail, raw = pooled(states, module.position_bias.float(), mask.groups, tail, overlap)
    entries = normed(module.kv_norm, entries)
    angles = _angles(module, entries, mask.groups.positions, mask.entry_angles)
    entries = rotated(entries[:, :, None], *angles).squeeze(2)
    if cache is None:
        return entries
    return cache.update_compressed_states(
        entries,
        module.layer_idx,
        mask.groups.counts,
        hidden.shape[1],
        group_size=module.compress_rate,
        name=name,
        tail=tail,
        groups=raw,
    )
