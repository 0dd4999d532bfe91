"""The layers that attend to picks, and their indexer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers.models.glm5_next import modeling_glm5_next as stock

from cann_ops_tilelang._torch.arguments import require_range
from cann_ops_tilelang.attention.compressor.contract import MAX_RATIO, MIN_RATIO
from cann_ops_tilelang.attention.mla.contract import MAX_INDICES
from cann_ops_tilelang.integrations.transformers._classes import renamed_cache
from cann_ops_tilelang.integrations.transformers._dsa.attention import Call, LatentLayer
from cann_ops_tilelang.integrations.transformers._dsa.expanded import Dense
from cann_ops_tilelang.integrations.transformers._dsa.families.glm5_next.linear import (
    with_documents,
)
from cann_ops_tilelang.integrations.transformers._dsa.families.glm5_next.pools import Pools
from cann_ops_tilelang.integrations.transformers._dsa.groups import Groups, Pooled, pooled
from cann_ops_tilelang.integrations.transformers._dsa.indexer import TokenIndexer
from cann_ops_tilelang.integrations.transformers._dsa.roles import CALL, Options
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows, first_keys
from cann_ops_tilelang.integrations.transformers._dsa.training.targets import Target


class Glm5NextTextAttention(LatentLayer, stock.Glm5NextTextAttention):
    prepare = staticmethod(with_documents)

    @classmethod
    def check(cls, module: Any, options: Options) -> None:
        super().check(module, options)
        options.refuse_context_parallel("glm5_next, whose index keys are pooled")

    @renamed_cache
    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor,
        cache: Any = None,
        prev_topk_indices: Tensor | None = None,
        **keywords: Any,
    ) -> tuple[Tensor, None, Tensor | None]:
        keywords.pop("position_embeddings", None)
        positions = keywords.pop("position_ids", None)
        if attention_mask.dim() == 1:  # `groups_of` takes the documents from positions.
            length = hidden_states.shape[1]
            starts, ends = Rows(attention_mask, None, length).windows(length)
            attention_mask = torch.arange(length + 1, device=starts.device)[None]
            positions = ends - starts
        inputs = attention_mask, cache, positions
        out, picks = self.attend(Call(hidden_states, None, *inputs, keywords), prev_topk_indices)
        return out, None, picks if self.next_skip_topk else None

    def sparse_target(self: Any, picks: Tensor, mass: Tensor, rows: Rows) -> Target:
        return Pools(self.config, rows).sparse_target(picks, mass)

    def dense_target(self: Any, dense: Dense, queries: Tensor, rows: Rows) -> Target:
        return Pools(self.config, rows).dense_target(dense.target(queries, with_lse=True))


class Glm5NextTextIndexer(TokenIndexer, stock.Glm5NextTextIndexer):
    @classmethod
    def check(cls, module: Any, options: Options) -> None:
        size = module.index_kpool
        require_range(f"for {CALL}, index_kpool", size, MIN_RATIO, MAX_RATIO)
        tail = size - 1 if module.index_kpool_always_select_tail else 0
        require_range(f"for {CALL}, index_topk", module.index_topk, size, MAX_INDICES - tail)
        cls.check_sizes(module.n_heads, module.head_dim, module.index_topk // size, options)

    def picker(
        self: Any,
        hidden: Tensor,
        angles: list[Tensor],
        rows: Rows,
        cache: Any,
        keywords: Mapping[str, Any],
    ) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
        pools, size = Pools(self.config, rows), self.index_kpool
        tail = None if cache is None else cache.get_compression_tail(self.layer_idx)
        k, tail, raw = self._pooled(hidden, pools.groups, tail)
        if cache is not None:
            where = self.layer_idx, rows.mask, rows.length
            k = cache.update_compressed_states(k, *where, group_size=size, tail=tail, groups=raw)
        firsts = pools.groups.starts + first_keys(hidden, k.shape[1])
        select, to_tokens = self.selector(k, firsts, self.index_topk // size), pools.to_tokens()

        def pick(q: Tensor, weights: Tensor, first: Tensor, start: Tensor, seen: Tensor) -> Tensor:
            return to_tokens(select(q, weights, first, first + seen // size), start, seen)

        return pick, (firsts, pools.starts, pools.seen)

    def keys(self: Any, hidden: Tensor, angles: list[Tensor], rows: Rows) -> Tensor:
        return self._pooled(hidden, Pools(self.config, rows).groups, None).entries

    def _pooled(self: Any, hidden: Tensor, groups: Groups, tail: Tensor | None) -> Pooled:
        gates = linear(hidden, self.index_kpool_compress_gate)
        states = torch.cat((self.normed_keys(hidden), gates), 2)
        return pooled(states, self.index_kpool_compress_ape, groups, tail, overlap=False)
