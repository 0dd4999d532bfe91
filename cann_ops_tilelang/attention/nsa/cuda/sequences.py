"""Makes the table of sequences from the caller's offsets. Every other kernel trusts that table."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS, FIRST_KEY, FIRST_TOKEN, KEY_COUNT

_THREADS = 128


def list_program(arch: str) -> Program:
    """One CTA, in which each thread has a run of the offsets.

    `key_ends` ends with one entry for each sequence, so `cu_seqlens_k` itself will do.
    """
    bounds, ends, columns = T.dynamic("bounds, ends, columns")

    @T.prim_func
    def nsa_list_sequences(
        cu_seqlens: T.Tensor((bounds,), T.int32),
        cu_seqlens_k: T.Tensor((bounds,), T.int32),
        key_ends: T.Tensor((ends,), T.int32),
        tokens: T.int32,
        key_rows: T.int32,
        table: T.Tensor((FIELDS, columns), T.int32),
    ) -> None:
        with T.Kernel(1, threads=_THREADS):
            run_maxima = T.alloc_shared((_THREADS, 2), T.int32)
            token, key = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
            index = T.alloc_var(T.int32)
            thread, run = T.get_thread_binding(), T.ceildiv(bounds, _THREADS)
            end = T.min((thread + 1) * run, bounds)

            pdl_wait(arch)
            index = thread * run
            while index < end:
                token = T.max(token, cu_seqlens[index])
                key = T.max(key, cu_seqlens_k[index])
                index += 1
            run_maxima[thread, 0] = token
            run_maxima[thread, 1] = key
            T.sync_threads()

            token = 0
            key = 0
            index = T.Select(thread * run < end, thread, 0)
            while index > 0:
                index -= 1
                token = T.max(token, run_maxima[index, 0])
                key = T.max(key, run_maxima[index, 1])

            index = thread * run
            while index < end:
                token = T.min(T.max(token, cu_seqlens[index]), tokens)
                key = T.min(T.max(key, cu_seqlens_k[index]), key_rows)
                following = T.min(index + 1, bounds - 1)
                key_end = T.min(cu_seqlens_k[following], key_ends[ends - bounds + following])
                table[FIRST_TOKEN, 1 + index] = token
                table[FIRST_KEY, 1 + index] = key
                table[KEY_COUNT, 1 + index] = T.clamp(key_end, key, key_rows) - key
                index += 1
            if thread < FIELDS:
                table[thread, 0] = 0
                table[thread, columns - 1] = T.Select(thread == FIRST_TOKEN, tokens, 0)

    return nsa_list_sequences
