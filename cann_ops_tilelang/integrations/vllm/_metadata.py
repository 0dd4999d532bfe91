"""What the ops need to know of a step. vLLM builds it once, for all the layers.

A usual step's metadata are only views of vLLM's own buffers. So building them launches nothing, and
a captured graph finds each step's values there.

Under tensor parallelism, vLLM may divide a long prefill among the ranks by token, which it calls
ShardQ. A rank then picks for the decoding rows and for its own share of the others, and these picks
lie end to end in the buffer. vLLM exchanges the queries and the results around the attention.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.ops.shardq import ShardQMetadata, ShardQSplit, build_shardq_split


@dataclass(slots=True)
class IndexerMetadata:
    block_table: Tensor
    slot_mapping: Tensor
    rows: slice | Tensor  # those of the step that this rank picks for
    cu_seqlens_q: Tensor  # the requests' shares of those rows
    context_lens: Tensor
    per_request: bool
    is_decoding: bool  # no request has more rows than a token and its drafts


@dataclass(slots=True)
class AttentionMetadata:
    slot_mapping: Tensor
    num_actual_tokens: int
    first_row: int = 0  # of these queries' picks, in the buffer
    shardq: ShardQMetadata | None = None

    # vLLM's layer reads these. They send every row to `forward_mqa`.
    num_decodes = num_prefills = num_decode_tokens = 0
    prefill = None


def can_shard(config: VllmConfig) -> bool:
    return (
        config.attention_config.sparse_mla_shard_q
        and config.parallel_config.tensor_parallel_size > 1
    )


class _Builder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, config, device)
        layers = config.compilation_config.static_forward_context
        self._shards = any(layers[name].use_shardq for name in layer_names)
        if can_shard(config):  # The decoding rows, which are not divided, should come first.
            self._init_reorder_batch_threshold(supports_spec_as_decode=True)

    @classmethod
    def get_cudagraph_support(cls, config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        """A graph can't hold a divided prefill, whose shares change from step to step."""
        return AttentionCGSupport.UNIFORM_BATCH if can_shard(config) else AttentionCGSupport.ALWAYS

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """vLLM has updated the buffers, so the views are up to date."""

    def _split(self, batch: CommonAttentionMetadata) -> ShardQSplit | None:
        return build_shardq_split(batch, self.vllm_config) if self._shards else None


class IndexerBuilder(_Builder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> IndexerMetadata:
        batch, requests = common_attn_metadata, common_attn_metadata.num_reqs
        metadata = IndexerMetadata(
            block_table=batch.block_table_tensor[:requests],
            slot_mapping=batch.slot_mapping,
            rows=slice(batch.num_actual_tokens),
            cu_seqlens_q=batch.query_start_loc[: requests + 1],
            context_lens=batch.seq_lens[:requests],
            per_request=True,
            is_decoding=batch.max_query_len <= max_decode_query_len(self.vllm_config),
        )
        if (split := self._split(batch)) is not None:
            decoding = split.num_decode_tokens
            rows = np.concatenate((np.arange(decoding), decoding + split.local_token_ids))
            _keep_rows(metadata, async_tensor_h2d(rows, self.device, torch.int32))
        return metadata


def _keep_rows(metadata: IndexerMetadata, rows: Tensor) -> None:
    """`rows` ascend, but have gaps, so each needs a length of its own."""
    ends = metadata.cu_seqlens_q[1:]
    request = torch.searchsorted(ends, rows, right=True)
    metadata.context_lens = (metadata.context_lens - ends)[request] + rows + 1
    metadata.cu_seqlens_q = torch.searchsorted(rows, metadata.cu_seqlens_q, out_int32=True)
    metadata.rows, metadata.per_request = rows, False


class AttentionBuilder(_Builder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AttentionMetadata:
        batch = common_attn_metadata
        metadata = AttentionMetadata(batch.slot_mapping, batch.num_actual_tokens)
        if (split := self._split(batch)) is not None:
            offsets = np.concatenate(([0], split.num_tokens_per_rank.cumsum()))
            metadata.shardq = ShardQMetadata(
                num_decode_tokens=split.num_decode_tokens,
                num_tokens_per_rank=split.num_tokens_per_rank.tolist(),
                token_ids=async_tensor_h2d(split.token_ids, self.device, torch.int64),
                rank_offsets=async_tensor_h2d(offsets, self.device, torch.int64),
            )
            metadata.shardq.attn_metadata = AttentionMetadata(
                batch.slot_mapping, len(split.local_token_ids), split.num_decode_tokens
            )
        return metadata
