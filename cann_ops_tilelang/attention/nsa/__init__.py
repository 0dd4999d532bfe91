"""Native Sparse Attention, on the query-major (NSA) and the key-block-major (FSA) schedule.

    selected/      attention to listed blocks of keys
    native/        all three branches, the choice of blocks and the gates; builds on `selected`
    compression/   the compressed keys and values, and the positions and RoPE that go with them
    decode/        calls with a cache; builds on `native`

`contract.py`, `reference.py` and `cuda/` hold what several of those share. `module.py` is the
layer, and `cache.py` its cache.
"""

from cann_ops_tilelang.attention.nsa.cache import NSACache
from cann_ops_tilelang.attention.nsa.compression.op import compress
from cann_ops_tilelang.attention.nsa.module import NativeSparseAttention
from cann_ops_tilelang.attention.nsa.native.op import native_sparse_attention
from cann_ops_tilelang.attention.nsa.selected.op import selected_attention

__all__ = [
    "NSACache",
    "NativeSparseAttention",
    "compress",
    "native_sparse_attention",
    "selected_attention",
]
