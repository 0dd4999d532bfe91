"""Recomputes the means of the pages that a list of pages or of slots names.

page                           = indices[i] >> page_shift
means[page], mean_scales[page] = the page's mean key in E4M3, as in `score.pool`
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bit,
    lane_index,
    lowest_bit,
    materialize,
    pdl_wait,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._torch.layouts import ALIGNMENT
from cann_ops_tilelang.attention.hisa.cuda.keys import Storage
from cann_ops_tilelang.attention.hisa.cuda.score import pool


def pool_pages_program(dim: int, page_size: int, index_dtype: str, arch: str) -> Program:
    """A CTA takes `cta_entries` entries of `indices`, up to 32, and pools their pages in turn.

    An entry in the same page as the one before it is skipped. Other repeats write one mean twice.
    """
    count = T.dynamic("count", T.int64)
    values_type, scales_type = Storage(dim, page_size).parameters()
    means_type, mean_scales_type = Storage(dim, 1).parameters()

    @T.prim_func
    def hisa_pool_pages(
        indices: T.Tensor((count,), index_dtype),
        page_shift: T.int32,
        after_store: T.int32,
        cta_entries: T.int32,
        cache_keys: values_type(),
        cache_scales: scales_type(),
        means: means_type(),
        mean_scales: mean_scales_type(),
    ) -> None:
        with T.Kernel(
            T.cast(T.truncdiv(count + cta_entries - 1, cta_entries), T.int32),
            threads=pool.THREADS,
            prelude=l2.PRELUDE,
        ) as cta:
            tiles.set_passes()
            T.assume(cache_keys.strides[0] % ALIGNMENT == 0)
            own = T.alloc_var(T.int32, init=-1)
            pending = T.alloc_var(T.uint32)
            lane = lane_index()
            entry = materialize(T.cast(cta, T.int64) * cta_entries + lane)
            # `store_keys` has waited for the list. Any other kernel may still be writing it.
            if after_store == 0:
                pdl_wait(arch)

            if lane < cta_entries and entry < count:
                named = materialize(indices[entry] >> page_shift)
                previous = materialize(indices[T.max(entry - 1, 0)] >> page_shift)
                if (
                    named >= 0
                    and named < cache_scales.shape[0]
                    and (entry == 0 or named != previous)
                ):
                    own = named
            pending = T.ballot(own >= 0)
            while pending != 0:
                holder = materialize(lowest_bit(pending))
                pending ^= bit(holder)
                page = materialize(T.shfl_sync(own, holder))
                _prefetch(cache_keys, cache_scales, page)
                pdl_wait(arch)
                first = page, 0
                pool.pool(
                    cache_keys, cache_scales, first, page_size, means, mean_scales, first, arch
                )
                T.sync_threads()
            pdl_wait(arch)

    return hisa_pool_pages


@T.macro
def _prefetch(cache_keys: Buffer, cache_scales: Buffer, page: Expr) -> None:
    """The page's older keys come from memory while the new ones are written."""
    key = T.get_thread_binding()
    if key < cache_keys.shape[1]:
        l2.prefetch(cache_keys, (page, key, 0))
        if key % 8 == 0:
            l2.prefetch(cache_scales, (page, key))
