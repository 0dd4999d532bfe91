"""The two kernels of `hisa/ascend/candidates` that read keys or scales through a block table.

    page, i       = block_table[request, j // page_size], j % page_size
    ranks[row, j] = the 16-bit rank of k_scale[page, i] * (summed[row] . k[page, i])
    slots[row]    = page * page_size + i, for each candidate j

The pipelines are the same. A page outside the cache ranks last, and gives slots of -1.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, Vector, as_type, materialize
from cann_ops_tilelang._ascend.topk.multipass import SEGMENT, STAGES
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.candidates.choose import Lists, choose
from cann_ops_tilelang.attention.hisa.ascend.candidates.estimate import estimate, ranks_type
from cann_ops_tilelang.attention.hisa.ascend.plan import BlockSize, plan_type

from .score_pages import Pages
from .store import paged_types


class _PageSlots:
    """A window begins with its request, so a segment begins with a page."""

    def __init__(self, block_table: Buffer, page_count: Scalar, page_size: int) -> None:
        self.block_table, self.page_count = block_table, page_count
        self.page = BlockSize(page_size, page_size.bit_length() - 1)
        self.entries = T.alloc_shared((STAGES, SEGMENT // page_size), "int32")

    @inline
    def fetch(self, stage: Scalar, origin: Scalar, first: Scalar, count: Scalar) -> None:
        entry, entries = first // self.page.keys, materialize(T.ceildiv(count, self.page.keys))
        T.copy(self.block_table[origin, entry : entry + entries], self.entries[stage, :entries])

    @inline
    def find(self, stage: Scalar, start: Scalar, offsets: Vector, listed: Vector) -> Vector:
        entry = as_type(S.vshrs(offsets, self.page.shift), "uint32")
        page = S.vgather2(self.entries[stage, 0], entry, listed)
        # Unsigned, a page of -1 is past the last page.
        is_cached = S.vcmps(as_type(page, "uint32"), T.cast(self.page_count, "uint32"), op="lt")
        slot = S.vadd(S.vshls(page, self.page.shift), self.page.remainder(offsets))
        return S.vsel(slot, S.vdup(-1, "int32"), is_cached)


@functools.cache
def estimate_pages(dim: int, page_size: int, cores: int) -> Program:
    rows, pages, requests, table_width = T.dynamic("rows, pages, requests, table_width")
    k_type, scale_type = paged_types("k", pages, page_size, dim)

    @T.prim_func
    def hisa_estimate_pages(
        ranks: ranks_type(rows),
        summed: T.Tensor((rows, dim), "float8_e4m3fn"),
        plan: plan_type(rows),
        k: k_type,
        k_scale: scale_type,
        block_table: T.Tensor((requests, table_width), "int32"),
    ) -> None:
        estimate(ranks, summed, plan, Pages(k, k_scale, block_table), cores)

    return hisa_estimate_pages


@functools.cache
def choose_in_pages(dim: int, page_size: int, cores: int) -> Program:
    rows, candidate_topk = T.dynamic("rows, candidate_topk")
    pages, requests, table_width = T.dynamic("pages, requests, table_width")
    k_type, scale_type = paged_types("k", pages, page_size, dim)

    @T.prim_func
    def hisa_choose_in_pages(
        positions: T.Tensor((rows, candidate_topk), "int32"),
        slots: T.Tensor((rows, candidate_topk), "int32"),
        scales: T.Tensor((rows, candidate_topk), "float32"),
        ranks: ranks_type(rows),
        plan: plan_type(rows),
        k: k_type,
        k_scale: scale_type,
        block_table: T.Tensor((requests, table_width), "int32"),
    ) -> None:
        lists, storage = Lists(positions, slots, scales), Pages(k, k_scale, block_table)
        make_finder = functools.partial(_PageSlots, block_table, pages, page_size)
        choose(lists, ranks, plan, storage, make_finder, cores)

    return hisa_choose_in_pages
