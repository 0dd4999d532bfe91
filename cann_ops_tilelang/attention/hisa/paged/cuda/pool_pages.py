"""Recomputes the means of the pages that a list of pages or of slots names."""

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bit,
    lowest_bit,
    materialize,
    pdl_wait,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._torch.layouts import ALIGNMENT
from cann_ops_tilelang.attention.hisa.cuda import pool
from cann_ops_tilelang.attention.hisa.cuda.keys import Storage


def pool_pages_program(dim: int, page_size: int, index_dtype: str, arch: str) -> Program:
    """An entry of `numbers`, shifted right by `shift`, is a page. A CTA takes `share`, up to 32.

    An entry in the page of the one before it is passed over. Other repeats write one mean twice.
    """
    count = T.dynamic("count", T.int64)
    values_type, scales_type = Storage(dim, page_size).parameters()
    means_type, factors_type = Storage(dim, 1).parameters()

    @T.prim_func
    def hisa_pool_pages(
        numbers: T.Tensor((count,), index_dtype),
        shift: T.int32,
        share: T.int32,
        values: values_type(),
        scales: scales_type(),
        means: means_type(),
        factors: factors_type(),
    ) -> None:
        with T.Kernel(
            T.cast(T.truncdiv(count + share - 1, share), T.int32),
            threads=pool.THREADS,
            prelude=l2.PRELUDE,
        ) as cta:
            tiles.set_passes()
            T.assume(values.strides[0] % ALIGNMENT == 0)
            own = T.alloc_var(T.int32, init=-1)
            pending = T.alloc_var(T.uint32)
            lane = T.get_thread_binding() % 32
            entry = materialize(T.cast(cta, T.int64) * share + lane)
            # Slots are an input of the kernel before this one, so they are ready.
            if shift == 0:
                pdl_wait(arch)

            if lane < share and entry < count:
                named = materialize(numbers[entry] >> shift)
                previous = materialize(numbers[T.max(entry - 1, 0)] >> shift)
                if named >= 0 and named < scales.shape[0] and (entry == 0 or named != previous):
                    own = named
            pending = T.ballot(own >= 0)
            while pending != 0:
                holder = materialize(lowest_bit(pending))
                pending ^= bit(holder)
                page = materialize(T.shfl_sync(own, holder))
                _prefetch(values, scales, page)
                pdl_wait(arch)
                pool.pool(values, scales, (page, 0), page_size, means, factors, (page, 0))
                T.sync_threads()
            pdl_wait(arch)

    return hisa_pool_pages


@T.macro
def _prefetch(values: Buffer, scales: Buffer, page: Expr) -> None:
    """The page's older keys come from memory while the new ones are written."""
    key = T.get_thread_binding()
    if key < values.shape[1]:
        l2.prefetch(values, (page, key, 0))
        if key % 8 == 0:
            l2.prefetch(scales, (page, key))
