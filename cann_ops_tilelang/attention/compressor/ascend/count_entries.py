"""Mends the caller's offsets, and counts the entries. Every other kernel trusts the results.

    offsets[s]    = clamp(max(cu_seqlens[: s + 1]), 0, tokens)
    cu_entries[s] = sum over i < s of (offsets[i + 1] - offsets[i]) // ratio

One core's scalar unit takes both scans, in UB.
"""

import functools

import tilelang.ascend.language as T

from cann_ops_tilelang._ascend.dialect import KEEP_IN_L2, materialize, on_pipe, schedule_by_hand
from cann_ops_tilelang._jit.programs import Program

_CHUNK = 2048
_GIVEN, _RESULTS = range(2)  # mutexes


@functools.cache
def count_entries_program() -> Program:
    bounds = T.dynamic("bounds")

    @T.prim_func
    def compress_kv_count_entries(
        cu_seqlens: T.Tensor((bounds,), "int32"),
        tokens: T.int32,
        ratio: T.int32,
        offsets: T.Tensor((bounds,), "int32"),
        cu_entries: T.Tensor((bounds,), "int32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(1):
            given_ub = T.alloc_shared((_CHUNK,), "int32")
            offsets_ub = T.alloc_shared((_CHUNK,), "int32")
            entries_ub = T.alloc_shared((_CHUNK,), "int32")
            first, entries = T.alloc_var("int32"), T.alloc_var("int32", init=0)
            first = T.min(T.max(cu_seqlens[0], 0), tokens)
            for chunk in T.serial(T.ceildiv(bounds, _CHUNK)):
                count = materialize(T.min(bounds - chunk * _CHUNK, _CHUNK))
                span = slice(chunk * _CHUNK, chunk * _CHUNK + count)
                with on_pipe("MTE2", _GIVEN):
                    T.copy(cu_seqlens[span], given_ub[:count])
                with on_pipe("S", _GIVEN, _RESULTS):
                    for i in T.serial(count):
                        end = materialize(T.min(T.max(given_ub[i], first), tokens))
                        entries = entries + T.truncdiv(end - first, ratio)
                        first = end
                        offsets_ub[i] = end
                        entries_ub[i] = entries
                with on_pipe("MTE3", _RESULTS):
                    T.copy(offsets_ub[:count], offsets[span], l2_cache_ctrl=KEEP_IN_L2)
                    T.copy(entries_ub[:count], cu_entries[span], l2_cache_ctrl=KEEP_IN_L2)

    return compress_kv_count_entries
