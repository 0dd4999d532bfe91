"""Native Sparse Attention, on the query-major (NSA) and the key-block-major (FSA) schedule."""

from cann_ops_tilelang.attention.nsa.cache import NSACache
from cann_ops_tilelang.attention.nsa.module import NativeSparseAttention
from cann_ops_tilelang.attention.nsa.ops.compression import compress
from cann_ops_tilelang.attention.nsa.ops.native import native_sparse_attention
from cann_ops_tilelang.attention.nsa.ops.selected import selected_attention

__all__ = [
    "NSACache",
    "NativeSparseAttention",
    "compress",
    "native_sparse_attention",
    "selected_attention",
]
