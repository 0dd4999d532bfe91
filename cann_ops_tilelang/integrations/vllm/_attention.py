"""The attention back end: `sparse_mla` on the slots that the last indexer picked."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, MLAAttentionImpl

from cann_ops_tilelang import sparse_mla, store_mla_kv
from cann_ops_tilelang.attention.mla.formats import FP8_DS_MLA, KEY_DIM
from cann_ops_tilelang.integrations.vllm import NAME
from cann_ops_tilelang.integrations.vllm._config import PAGE
from cann_ops_tilelang.integrations.vllm._metadata import (
    AttentionBuilder,
    AttentionMetadata,
    can_shard,
)
from cann_ops_tilelang.integrations.vllm._patches import adopt_indexer, group_apart


class Backend(AttentionBackend):
    """vLLM refuses, by name, each feature that a back end does not claim here."""

    supported_dtypes: ClassVar = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "fp8_ds_mla"]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type["Attention"]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[AttentionBuilder]:
        return AttentionBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [KEY_DIM]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8


class DividedBackend(Backend):
    """Of the layers that divide a prefill. `_patches.group_apart` says why it is a class."""


class Attention(MLAAttentionImpl):
    """One layer's. vLLM makes it just after the layer's indexer, if the layer has one."""

    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        *,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        indexer: Any,
        topk_indices_buffer: Tensor,
        **_: Any,
    ) -> None:
        config = get_current_vllm_config()
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_cache_dtype, self.kv_lora_rank = kv_cache_dtype, kv_lora_rank
        self.use_shardq = can_shard(config)
        self._layers = config.compilation_config.static_forward_context
        self._ranks = config.parallel_config.tensor_parallel_size
        self._indexer, self._shared_picks = indexer, topk_indices_buffer
        if indexer is not None:
            result_bytes = num_heads * kv_lora_rank * config.model_config.dtype.itemsize
            adopt_indexer(indexer, result_bytes)

    @property
    def _picks(self) -> Tensor:
        """vLLM gives a draft model's modules the target's buffer after it has made them."""
        return self._shared_picks if self._indexer is None else self._indexer.topk_indices_buffer

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self.use_shardq:
            group_apart(self._layers.values(), self, DividedBackend)
        self._compile_kernels(act_dtype)

    def _compile_kernels(self, act_dtype: torch.dtype) -> None:
        """A call without rows loads all the kernels that a call of any size needs."""
        if self._indexer is not None:
            self._indexer.k_cache.compile_kernels(self._indexer.n_head, act_dtype, self._picks)
        rows = self._picks.new_empty(0, self.head_size, dtype=act_dtype)
        cache = rows.view(0, PAGE, self.head_size)
        if self.kv_cache_dtype == "fp8_ds_mla":
            cache = rows.new_empty(0, PAGE, FP8_DS_MLA.row_bytes, dtype=torch.uint8)
        latent, rope = rows.tensor_split([self.kv_lora_rank], dim=1)
        store_mla_kv(latent, rope, cache, rows.new_empty(0, dtype=torch.int64))
        for heads in {self.num_heads, self.num_heads * (self._ranks if self.use_shardq else 1)}:
            self._attend(rows.view(0, heads, self.head_size), cache, first_row=0)

    def record_logical_topk_ready(self) -> None:
        """vLLM calls it after the indexer. The picks are on the same stream, so nothing waits."""

    def do_kv_cache_update(
        self, latent: Tensor, rope: Tensor, cache: Tensor, slot_mapping: Tensor, *_: Any
    ) -> None:
        """Only the portable model calls it. The other writes the cache from a kernel of its own."""
        if cache.numel():
            store_mla_kv(latent, rope.squeeze(1), cache, slot_mapping.flatten())

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        cache: Tensor,
        metadata: AttentionMetadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        return self._attend(q, cache, metadata.first_row), None

    def _attend(self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, first_row: int) -> Tensor:
        q, q_rope = q if isinstance(q, tuple) else (q, None)
        picks = self._picks[first_row : first_row + len(q)]
        return sparse_mla(q, cache, picks, self.scale, q_rope=q_rope, value_dim=self.kv_lora_rank)
