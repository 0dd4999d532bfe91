"""The layer's attention with a cache, as one op, and the op that then commits its tokens.

In plain PyTorch, to add a token to the cache would be some eighty small launches.
"""

from types import ModuleType

from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.nsa.decode import contract, reference


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.nsa.decode.cuda import launcher

    return launcher


EXTEND = define(
    contract.nsa_extend,
    cpu=reference,
    cuda=_cuda_launcher,
    private=True,
    mutates=("out", "token_info", "keys", "values", "k_compressed", "v_compressed"),
    autocast=(7, 8, 9),  # the compression's parameters
)
COMMIT = define(
    contract.nsa_commit,
    cpu=reference,
    cuda=_cuda_launcher,
    private=True,
    mutates=("out", "recent_keys", "lengths"),
)
