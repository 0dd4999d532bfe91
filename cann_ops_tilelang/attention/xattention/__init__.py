"""XAttention (arXiv 2503.16428): the estimate in one call, and in three stages."""

from cann_ops_tilelang.attention.xattention.ops.prefill import xattn_estimate
from cann_ops_tilelang.attention.xattention.ops.stages import (
    find_blocks_chunked,
    flat_group_gemm_fuse_reshape,
    merge_softmax_stats,
    softmax_compute_partial_stats,
    softmax_normalize_and_block_sum,
)

__all__ = [
    "find_blocks_chunked",
    "flat_group_gemm_fuse_reshape",
    "merge_softmax_stats",
    "softmax_compute_partial_stats",
    "softmax_normalize_and_block_sum",
    "xattn_estimate",
]
