"""XAttention (arXiv 2503.16428): estimate which blocks of a prefill matter, and attend to those.

This module exports the estimate, both as one call and as three stages over chunks of keys.
"""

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
