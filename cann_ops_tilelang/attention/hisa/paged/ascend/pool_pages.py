"""Recomputes the means of the pages that a list of pages or of slots names."""

import functools

import tilelang.ascend.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, schedule_by_hand
from cann_ops_tilelang._ascend.slots import SlotList
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.pool import STAGES, Pooler

from .store import paged_types


class _MeanWriter:
    def __init__(self, values: Buffer, scales: Buffer, means: Buffer, factors: Buffer) -> None:
        self.values, self.scales, self.means, self.factors = values, scales, means, factors
        self.pooler = Pooler(dim=int(values.shape[2]), block_size=int(values.shape[1]))

    @inline
    def fetch(self, turn: Scalar, page: Scalar) -> None:
        self.pooler.fetch(turn % STAGES, self.values[page, :, :], self.scales[page, :])

    @inline
    def write(self, turn: Scalar, page: Scalar) -> None:
        self.pooler.write(turn % STAGES, self.means[page, 0, :], self.factors[page, :])


@functools.cache
def pool_pages_program(dim: int, page_size: int, index_dtype: str, cores: int) -> Program:
    """An entry of `numbers`, divided by `per_page`, is a page."""
    entries, pages = T.dynamic("entries"), T.dynamic("pages")
    values_type, scales_type = paged_types("keys", pages, page_size, dim)
    means_type, factors_type = paged_types("means", pages, 1, dim)

    @T.prim_func
    def hisa_pool_pages(
        numbers: T.Tensor((entries,), index_dtype),
        per_page: T.int32,
        values: values_type,
        scales: scales_type,
        means: means_type,
        factors: factors_type,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            writer = _MeanWriter(values, scales, means, factors)
            SlotList(numbers, core, cores).for_each_page(pages, per_page, writer)

    return hisa_pool_pages
