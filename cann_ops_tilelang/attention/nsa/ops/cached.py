"""The layer's attention with a cache, as one op, and the op that then commits its tokens.

In plain PyTorch, to add a token to the cache would be some eighty small launches.
"""

from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.nsa import contract, reference
from cann_ops_tilelang.attention.nsa.ops import cuda_launcher

EXTEND = define(
    contract.nsa_extend,
    cpu=reference,
    cuda=cuda_launcher,
    private=True,
    mutates=("out", "notes", "keys", "values", "k_compressed", "v_compressed"),
    autocast=(7, 8, 9),  # the compression's parameters
)
COMMIT = define(
    contract.nsa_commit,
    cpu=reference,
    cuda=cuda_launcher,
    private=True,
    mutates=("out", "recent_keys", "lengths"),
)
