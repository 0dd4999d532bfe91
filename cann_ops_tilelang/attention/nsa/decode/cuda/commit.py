"""Makes the tokens that `append.py` wrote part of the cache. A CTA has one token.

    lengths[sequence]                             = position + 1     for a sequence's last token
    recent_keys[sequence, position % kernel_size] = k[t]             for its last `kernel_size`

If a sequence's tokens did not fit, its length becomes `max_length + 1`, and their `out` NaN.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import NAN, materialize, pdl_wait
from cann_ops_tilelang._cuda.tiles import set_passes
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.cuda import rope
from cann_ops_tilelang.attention.nsa.decode.contract import (
    INFO_COLUMNS,
    POSITION,
    SEQUENCE,
    TOKENS_AFTER,
)

_THREADS = 64


def commit_program(kv_heads: int, dim: int, dtype: str, out_dtype: str, arch: str) -> Program:
    tokens, hidden = T.dynamic("tokens, hidden", T.int64)
    sequences, size = T.dynamic("sequences, size")

    @T.prim_func
    def nsa_commit_tokens(
        out: T.Tensor((tokens, hidden), out_dtype),
        token_info: T.Tensor((tokens, INFO_COLUMNS), T.int32),
        k: T.Tensor((tokens, kv_heads, dim), dtype),
        recent_keys: T.Tensor((sequences, size, kv_heads, dim), dtype),
        lengths: T.Tensor((sequences,), T.int32),
        max_length: T.int32,
    ) -> None:
        with T.Kernel(T.cast(tokens, T.int32), threads=_THREADS) as token:
            set_passes()
            column = T.alloc_var(T.int64)
            pdl_wait(arch)
            sequence, position = (materialize(token_info[token, i]) for i in (SEQUENCE, POSITION))
            tokens_after = materialize(token_info[token, TOKENS_AFTER])
            if (sequence >= 0) & (sequence < sequences):
                if (tokens_after == 0) & (T.get_thread_binding() == 0):
                    lengths[sequence] = T.Select(position < 0, max_length, position) + 1
                for head in rope.own_heads(kv_heads, dim, _THREADS):
                    if (position >= 0) & (tokens_after < size) & (head < kv_heads):
                        rope.copy_pair(
                            k, (token, head), recent_keys, (sequence, position % size, head)
                        )
                column = T.get_thread_binding()
                while (position < 0) & (column < hidden):
                    out[token, column] = NAN
                    column += _THREADS

    return nsa_commit_tokens
