"""Recomputes the means of the pages that a list of pages, or of slots, names.

    means[page], mean_scales[page] = the mean of k[page] * k_scale[page], in E4M3

`hisa/ascend/pool.py` has the exact formula and the pipeline. Each page is pooled once in a launch.
"""

import functools

import tilelang.ascend.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, schedule_by_hand
from cann_ops_tilelang._ascend.slots import SlotList
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.pool import STAGES, Pooler

from .store import paged_types


class _MeanWriter:
    def __init__(self, k: Buffer, k_scale: Buffer, means: Buffer, mean_scales: Buffer) -> None:
        self.k, self.k_scale, self.means, self.mean_scales = k, k_scale, means, mean_scales
        self.pooler = Pooler(dim=int(k.shape[2]), block_size=int(k.shape[1]))

    @inline
    def fetch(self, turn: Scalar, page: Scalar) -> None:
        self.pooler.fetch(turn % STAGES, self.k[page, :, :], self.k_scale[page, :])

    @inline
    def write(self, turn: Scalar, page: Scalar) -> None:
        self.pooler.write(turn % STAGES, self.means[page, 0, :], self.mean_scales[page, :])


@functools.cache
def pool_pages_program(dim: int, page_size: int, index_dtype: str, cores: int) -> Program:
    """Each of `entries` names the page `entry // span`: `span` is 1 for pages, or the page size."""
    entry_count, pages = T.dynamic("entry_count"), T.dynamic("pages")
    k_type, k_scale_type = paged_types("keys", pages, page_size, dim)
    means_type, mean_scales_type = paged_types("means", pages, 1, dim)

    @T.prim_func
    def hisa_pool_pages(
        entries: T.Tensor((entry_count,), index_dtype),
        span: T.int32,
        k: k_type,
        k_scale: k_scale_type,
        means: means_type,
        mean_scales: mean_scales_type,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            writer = _MeanWriter(k, k_scale, means, mean_scales)
            SlotList(entries, core, cores).for_each_page(pages, span, writer)

    return hisa_pool_pages
