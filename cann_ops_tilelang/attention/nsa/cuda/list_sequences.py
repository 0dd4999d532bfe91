"""Makes the table of sequences from the caller's offsets. Every other kernel trusts that table.

    first_token[s] = clamp(max(cu_seqlens[: s + 1]), 0, tokens)
    first_key[s]   = clamp(max(cu_seqlens_k[: s + 1]), 0, key_rows)
    key_count[s]   = clamp(min(cu_seqlens_k[s + 1], key_ends[s]), first_key[s], key_rows)
                     - first_key[s]

Sequence `s` is column `s + 1`. One CTA takes the running maxima, and each of its threads has some
consecutive offsets.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS, FIRST_KEY, FIRST_TOKEN, KEY_COUNT

_THREADS = 128


def list_sequences_program(arch: str) -> Program:
    """`key_ends` is indexed from its end, so `cu_seqlens_k` itself will do for it."""
    bounds, ends, columns = T.dynamic("bounds, ends, columns")

    @T.prim_func
    def nsa_list_sequences(
        cu_seqlens: T.Tensor((bounds,), T.int32),
        cu_seqlens_k: T.Tensor((bounds,), T.int32),
        key_ends: T.Tensor((ends,), T.int32),
        tokens: T.int32,
        key_rows: T.int32,
        sequences: T.Tensor((FIELDS, columns), T.int32),
    ) -> None:
        with T.Kernel(1, threads=_THREADS):
            thread_maxima = T.alloc_shared((_THREADS, 2), T.int32)
            token, key = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
            index = T.alloc_var(T.int32)
            thread, per_thread = T.get_thread_binding(), T.ceildiv(bounds, _THREADS)
            end = T.min((thread + 1) * per_thread, bounds)

            pdl_wait(arch)
            index = thread * per_thread
            while index < end:
                token = T.max(token, cu_seqlens[index])
                key = T.max(key, cu_seqlens_k[index])
                index += 1
            thread_maxima[thread, 0] = token
            thread_maxima[thread, 1] = key
            T.sync_threads()

            token = 0
            key = 0
            index = T.Select(thread * per_thread < end, thread, 0)
            while index > 0:
                index -= 1
                token = T.max(token, thread_maxima[index, 0])
                key = T.max(key, thread_maxima[index, 1])

            index = thread * per_thread
            while index < end:
                token = T.min(T.max(token, cu_seqlens[index]), tokens)
                key = T.min(T.max(key, cu_seqlens_k[index]), key_rows)
                following = T.min(index + 1, bounds - 1)
                key_end = T.min(cu_seqlens_k[following], key_ends[ends - bounds + following])
                sequences[FIRST_TOKEN, 1 + index] = token
                sequences[FIRST_KEY, 1 + index] = key
                sequences[KEY_COUNT, 1 + index] = T.clamp(key_end, key, key_rows) - key
                index += 1
            if thread < FIELDS:
                sequences[thread, 0] = 0
                sequences[thread, columns - 1] = T.Select(thread == FIRST_TOKEN, tokens, 0)

    return nsa_list_sequences
