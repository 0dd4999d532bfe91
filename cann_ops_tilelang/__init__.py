"""Sparse-attention operators in TileLang, for Ascend 950 NPUs and NVIDIA GPUs."""

from cann_ops_tilelang.attention.hisa.op import hisa_indexer

__version__ = "0.1.0"

__all__ = ["hisa_indexer"]
