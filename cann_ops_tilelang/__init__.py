"""Sparse-attention and mHC operators in TileLang, for Ascend 950 NPUs and NVIDIA GPUs."""

from cann_ops_tilelang import traffic
from cann_ops_tilelang.attention.compressor.op import compress_kv
from cann_ops_tilelang.attention.hisa.op import hisa_indexer
from cann_ops_tilelang.attention.hisa.paged.op import (
    hisa_indexer_paged,
    pool_index_pages,
    store_index_keys,
)
from cann_ops_tilelang.attention.hisa.recall import hisa_recall
from cann_ops_tilelang.attention.indexer_loss.dense.op import dense_indexer_loss
from cann_ops_tilelang.attention.indexer_loss.sparse.op import indexer_loss
from cann_ops_tilelang.attention.mla.mass.op import attention_mass
from cann_ops_tilelang.attention.mla.op import sparse_mla, store_mla_kv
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
from cann_ops_tilelang.mhc.post.op import mhc_post
from cann_ops_tilelang.mhc.pre.op import mhc_post_pre, mhc_pre
from cann_ops_tilelang.quantize.op import quantize_fp8

__version__ = "0.2.0"

__all__ = [
    "NativeSparseAttention",
    "attention_mass",
    "block_sparse_attention",
    "compress_kv",
    "dense_indexer_loss",
    "hisa_indexer",
    "hisa_indexer_paged",
    "hisa_recall",
    "indexer_loss",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre",
    "native_sparse_attention",
    "pool_index_pages",
    "quantize_fp8",
    "selected_attention",
    "sparse_mla",
    "store_index_keys",
    "store_mla_kv",
    "traffic",
    "xattention_prefill",
    "xattn_estimate",
]
