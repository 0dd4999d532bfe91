"""A layer's index cache, and the picks that are made from it."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CacheConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.attention.backend import AttentionBackend

from cann_ops_tilelang import hisa_indexer_paged, pool_index_pages, store_index_keys
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.paged.cache import MEAN_TAIL_BYTES, SCALE_BYTES
from cann_ops_tilelang.integrations.vllm import NAME
from cann_ops_tilelang.integrations.vllm._config import INDEX_DIM, PAGE, Settings
from cann_ops_tilelang.integrations.vllm._metadata import (
    AttentionMetadata,
    IndexerBuilder,
    IndexerMetadata,
)
from cann_ops_tilelang.integrations.vllm._queries import quantize

_KEY_BYTES = INDEX_DIM + SCALE_BYTES
_MEAN_BYTES = INDEX_DIM + MEAN_TAIL_BYTES
_WORKSPACE_BYTES = 256 * 2**20  # the most that a call of the indexer takes


class IndexerBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CANN_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[IndexerBuilder]:
        return IndexerBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE]


class DividedIndexerBackend(IndexerBackend):
    """Of the layers that divide a prefill. `_patches.group_apart` says why it is a class."""


class IndexCache(DeepseekV32IndexerCache):
    """vLLM's index cache. With `block_topk`, each page is longer, and ends with its mean.

    So the mean goes along when vLLM shares, copies or reuses a page.
    """

    kv_cache: Tensor
    page_means: Tensor | None = None
    use_shardq = False  # vLLM's attention layer may set it

    def __init__(
        self, prefix: str, cache_config: CacheConfig, settings: Settings, result_bytes: int
    ) -> None:
        """`result_bytes` is the size of the attention's result, for each token."""
        extra = 0 if settings.block_topk is None else ceil_div(_MEAN_BYTES, PAGE)
        super().__init__(_KEY_BYTES + extra, torch.uint8, prefix, cache_config)
        self.settings = settings
        self._result_bytes, self._has_checked_slots = result_bytes, False

    def get_attn_backend(self) -> type[IndexerBackend]:
        return DividedIndexerBackend if self.use_shardq else IndexerBackend

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        if self.settings.block_topk is not None:
            pages = self.kv_cache.view(-1, PAGE * self.head_dim)
            keys, tails = pages.tensor_split([PAGE * _KEY_BYTES], dim=1)
            self.kv_cache = keys.unflatten(1, (PAGE, _KEY_BYTES))
            self.page_means = tails[:, :_MEAN_BYTES]

    def pick(self, q: Tensor, k: Tensor | None, weights: Tensor, picks: Tensor) -> None:
        """Write slots to the first rows of `picks`. `k` is None if the model has stored it."""
        layers = get_forward_context().attn_metadata
        if not isinstance(layers, dict):
            # vLLM is measuring a step's memory, to give the rest to the caches.
            q.new_empty(_WORKSPACE_BYTES + len(q) * self._result_bytes, dtype=torch.uint8)
            return
        if not self._has_checked_slots:
            _require_same_slots(layers)
            self._has_checked_slots = True
        _step(
            self.kv_cache, self.page_means, self.settings, layers[self.prefix], q, k, weights, picks
        )

    def compile_kernels(self, heads: int, dtype: torch.dtype, picks: Tensor) -> None:
        """A call without rows loads all the kernels that a call of any size will need."""

        def empty(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return picks.new_zeros(shape, dtype=dtype)

        cache = empty(0, PAGE, _KEY_BYTES, dtype=torch.uint8)
        means = (
            None if self.settings.block_topk is None else empty(0, _MEAN_BYTES, dtype=torch.uint8)
        )
        q = empty(0, heads, INDEX_DIM, dtype=dtype)
        (q, weights), slots = quantize(q, q[..., 0], 1.0), empty(0, dtype=torch.int64)
        for k, is_decoding in ((None, True), (empty(0, INDEX_DIM, dtype=dtype), False)):
            batch = IndexerMetadata(
                empty(0, 0), slots, slice(0), empty(1), empty(0), True, is_decoding
            )
            _step(cache, means, self.settings, batch, q, k, weights, picks)


def _step(
    cache: Tensor,
    page_means: Tensor | None,
    settings: Settings,
    batch: IndexerMetadata,
    q: Tensor,
    k: Tensor | None,
    weights: Tensor,
    picks: Tensor,
) -> None:
    if k is not None:
        store_index_keys(k, cache, batch.slot_mapping[: len(k)], page_means, scale_format="fp32")
    elif page_means is not None:
        pool_index_pages(cache, page_means, batch.slot_mapping, slots=True, scale_format="fp32")
    q = q[batch.rows]
    hisa_indexer_paged(
        q,
        cache,
        weights[batch.rows],
        batch.block_table,
        batch.cu_seqlens_q,
        batch.context_lens,
        page_means,
        block_topk=settings.block_topk,
        topk_tokens=picks.shape[1],
        # A decoding step reads every key in either mode, and is mostly quicker when exact.
        candidate_topk=None if batch.is_decoding else settings.candidate_topk,
        slots=True,
        out=picks[: len(q)],
        scale_format="fp32",
        per_request=batch.per_request,
    )


def _require_same_slots(layers: dict[str, Any]) -> None:
    """The picks are slots of the index cache, and the attention reads its own cache there."""
    ours = (
        each for each in layers.values() if isinstance(each, IndexerMetadata | AttentionMetadata)
    )
    if len({each.slot_mapping.data_ptr() for each in ours}) > 1:
        raise ValueError(
            f"{NAME} needs the index caches and the attention's caches in one KV cache group, "
            "but vLLM has put them in several"
        )
