"""Sparse-attention and mHC operators in TileLang, for Ascend 950 NPUs and NVIDIA GPUs."""

from cann_ops_tilelang import traffic
from cann_ops_tilelang.attention.hisa.op import hisa_indexer
from cann_ops_tilelang.attention.nsa import (
    NativeSparseAttention,
    native_sparse_attention,
    selected_attention,
)
from cann_ops_tilelang.attention.xattention.ops.prefill import (
    block_sparse_attention,
    xattention_prefill,
    xattn_estimate,
)
from cann_ops_tilelang.mhc.op import mhc_post

__version__ = "0.1.0"

__all__ = [
    "NativeSparseAttention",
    "block_sparse_attention",
    "hisa_indexer",
    "mhc_post",
    "native_sparse_attention",
    "selected_attention",
    "traffic",
    "xattention_prefill",
    "xattn_estimate",
]
