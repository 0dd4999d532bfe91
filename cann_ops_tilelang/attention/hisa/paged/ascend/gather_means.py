"""Gathers each request's page means end to end, so that `score_blocks` reads them contiguously.

    means[FIRST_MEAN + i], mean_scales[FIRST_MEAN + i] = page_means[block_table[request, i]]

Each mean takes a copy of its own. If the scorer gathered them itself, it would do so again for each
row group, and a tile's copies take sixty times as long as its matrix product.

Each vector core keeps two work items in flight:  GM -MTE2-> UB -V, for the scales-> UB -MTE3-> GM
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    as_type,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.loaders import not_a_number
from cann_ops_tilelang.attention.hisa.ascend.plan import (
    BLOCKS_TO_SCORE,
    FIELDS,
    FIRST_MEAN,
    ORIGIN,
)
from cann_ops_tilelang.attention.hisa.paged.cache import MEAN_TAIL_BYTES, SCALE_BYTES

_ITEM_MEANS = LANES  # means in a work item, so that their scales fill one register
_DMA_BLOCK = 32  # bytes

_STAGES = 2
_MEANS, _SCALES = 0, _STAGES  # mutexes, one a stage


class _Gatherer:
    """A page outside the cache gets the scale NaN. Its key is zeros, or a key gathered earlier."""

    def __init__(
        self, means: Buffer, mean_scales: Buffer, page_means: Buffer, block_table: Buffer
    ) -> None:
        self.means, self.mean_scales, self.page_means, self.block_table = (
            means,
            mean_scales,
            page_means,
            block_table,
        )
        self.dim = int(means.shape[1])
        self.row_words = (self.dim + _DMA_BLOCK) // 4
        self.rows = T.alloc_shared((_STAGES, _ITEM_MEANS, 4 * self.row_words), "uint8")
        self.words = T.view(self.rows, (_STAGES, _ITEM_MEANS * self.row_words), "float32")
        self.pages = T.alloc_shared((_STAGES, _ITEM_MEANS), "int32")
        self.scales_ub = T.alloc_shared((_STAGES, _ITEM_MEANS), "float32")

    @inline
    def clear(self) -> None:
        for stage in T.serial(_STAGES):
            with on_pipe("V", _MEANS + stage), T.SimdVF():
                for i in hardware_loop(self.row_words):
                    S.vsts(self.words[stage, i * LANES], S.vdup(0.0, "float32"))

    @inline
    def gather(
        self, turn: Scalar, request: Scalar, first: Scalar, count: Scalar, target: Scalar
    ) -> None:
        """The means of `count` of the request's pages, from its `first`, go to `target`."""
        stage, dim, cached = turn % _STAGES, self.dim, self.page_means.shape[0]
        with on_pipe("MTE2", _MEANS + stage):
            T.copy(self.block_table[request, first : first + count], self.pages[stage, :count])
            for i in T.serial(_ITEM_MEANS):
                if i < count:
                    page = materialize(self.block_table[request, first + i])
                    if page >= 0 and page < cached:
                        used = slice(0, dim + SCALE_BYTES)
                        T.copy(self.page_means[page, used], self.rows[stage, i, used])

        with on_pipe("V", _MEANS + stage, _SCALES + stage), T.SimdVF():
            pages = as_type(S.vld(self.pages[stage, 0]), "uint32")
            is_cached = S.vcmps(pages, T.cast(cached, "uint32"), op="lt")
            row_starts = as_type(S.vmuls(S.vci(0, "int32"), self.row_words), "uint32")
            scales = S.vgather2(self.words[stage, dim // 4], row_starts)
            S.vsts(self.scales_ub[stage, 0], S.vsel(scales, not_a_number(), is_cached))

        own = slice(target, target + count)
        with on_pipe("MTE3", _MEANS + stage, _SCALES + stage):
            T.copy(self.rows[stage, :count, :dim], self.means[own, :], l2_cache_ctrl=KEEP_IN_L2)
            T.copy(self.scales_ub[stage, :count], self.mean_scales[own], l2_cache_ctrl=KEEP_IN_L2)


@functools.cache
def gather_means(dim: int, cores: int) -> Program:
    """Only means that some row will score are gathered. Work items go to the cores round-robin."""
    rows, capacity = T.dynamic("rows, capacity")
    pages, requests, table_width = T.dynamic("pages, requests, table_width")
    stride = T.dynamic("means_stride", "int64")

    @T.prim_func
    def hisa_gather_means(
        means: T.Tensor((capacity, dim), "uint8"),
        mean_scales: T.Tensor((capacity,), "float32"),
        plan: T.Tensor((FIELDS, rows), "int32"),
        page_means: T.StridedTensor((pages, dim + MEAN_TAIL_BYTES), (stride, 1), "uint8"),
        block_table: T.Tensor((requests, table_width), "int32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            gatherer = _Gatherer(means, mean_scales, page_means, block_table)
            work_item, turn = T.alloc_var("int32", init=core), T.alloc_var("int32", init=0)
            row, wanted = T.alloc_var("int32", init=0), T.alloc_var("int32")
            gatherer.clear()

            while row < rows:
                request, first_mean = (
                    materialize(plan[ORIGIN, row]),
                    materialize(plan[FIRST_MEAN, row]),
                )
                wanted = 0
                while row < rows and plan[ORIGIN, row] == request:
                    wanted = T.max(wanted, plan[BLOCKS_TO_SCORE, row])
                    row = row + 1
                while work_item * _ITEM_MEANS < wanted:
                    first = materialize(work_item * _ITEM_MEANS)
                    count = materialize(T.min(_ITEM_MEANS, wanted - first))
                    gatherer.gather(turn, request, first, count, first_mean + first)
                    turn = turn + 1
                    work_item = work_item + cores
                work_item = work_item - T.ceildiv(wanted, _ITEM_MEANS)

    return hisa_gather_means
