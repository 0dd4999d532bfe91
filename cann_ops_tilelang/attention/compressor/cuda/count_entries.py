"""Mends the caller's offsets, and counts the entries. Every other kernel trusts the results.

    offsets[s]    = clamp(max(cu_seqlens[: s + 1]), 0, tokens)
    cu_entries[s] = sum over i < s of (offsets[i + 1] - offsets[i]) // ratio

One CTA takes both scans, with a thread for each offset of a round.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    materialize,
    of_lower_warps,
    pdl_wait,
    share_among_warps,
    warp_prefix_max,
    warp_prefix_sum,
)
from cann_ops_tilelang._jit.programs import Program

_THREADS = 256


def count_entries_program(arch: str) -> Program:
    bounds = T.dynamic("bounds")

    @T.prim_func
    def compress_kv_count_entries(
        cu_seqlens: T.Tensor((bounds,), T.int32),
        tokens: T.int32,
        ratio: T.int32,
        offsets: T.Tensor((bounds,), T.int32),
        cu_entries: T.Tensor((bounds,), T.int32),
    ) -> None:
        with T.Kernel(1, threads=_THREADS):
            by_warp = T.alloc_shared((2, _THREADS // 32), T.int32)
            done = T.alloc_var(T.int32, init=0)
            highest, entries = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
            pdl_wait(arch)
            while done < bounds:
                # A thread has the sequence that ends at its offset. The first offset ends none.
                index = materialize(done + T.get_thread_binding())
                given_first = materialize(cu_seqlens[T.clamp(index - 1, 0, bounds - 1)])
                given_end = materialize(cu_seqlens[T.min(index, bounds - 1)])

                in_warp = warp_prefix_max(T.clamp(given_first, highest, tokens))
                maxima = share_among_warps(by_warp, in_warp, 0)
                first = materialize(T.max(in_warp, T.warp_reduce_max(of_lower_warps(maxima))))
                end = materialize(T.clamp(given_end, first, tokens))

                counted = warp_prefix_sum(T.truncdiv(end - first, ratio))
                sums = share_among_warps(by_warp, counted, 1)
                before = materialize(entries + T.warp_reduce_sum(of_lower_warps(sums)))
                if index < bounds:
                    offsets[index] = end
                    cu_entries[index] = before + counted
                highest = T.warp_reduce_max(maxima)
                entries += T.warp_reduce_sum(sums)
                done += _THREADS

    return compress_kv_count_entries
