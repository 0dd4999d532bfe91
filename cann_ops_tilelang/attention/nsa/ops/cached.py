"""The layer's attention with a cache, as one op, and the op that then commits its tokens.

In plain PyTorch, to add a token to the cache would be some eighty small launches.
"""

from cann_ops_tilelang import _library
from cann_ops_tilelang.attention.nsa import contract

EXTEND = _library.define(
    contract.nsa_extend,
    private=True,
    mutates=("out", "notes", "keys", "values", "k_compressed", "v_compressed"),
    autocast=(7, 8, 9),  # the compression's parameters
)
COMMIT = _library.define(
    contract.nsa_commit, private=True, mutates=("out", "recent_keys", "lengths")
)
