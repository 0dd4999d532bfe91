"""Lay each request's page means end to end, where the coarse scorer takes them for a buffer's.

A mean takes a copy of its own. The scorer would repeat those for each group of rows, and a tile's
copies take sixty times as long as its product.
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
from cann_ops_tilelang.attention.hisa.ascend.plan import (
    BLOCKS_TO_SCORE,
    FIELDS,
    FIRST_MEAN,
    ORIGIN,
)
from cann_ops_tilelang.attention.hisa.ascend.score import not_a_number
from cann_ops_tilelang.attention.hisa.paged.cache import MEAN_TAIL_BYTES, SCALE_BYTES

_PIECE = LANES  # means
_DMA_BLOCK = 32  # bytes

_STAGES = 2
_MEANS, _FACTORS = 0, _STAGES  # mutexes, one a stage


class _Gatherer:
    """A page outside the cache gets the factor NaN, and any key but NaN."""

    def __init__(self, means: Buffer, factors: Buffer, page_means: Buffer, table: Buffer) -> None:
        self.means, self.factors, self.page_means, self.table = means, factors, page_means, table
        self.dim = int(means.shape[1])
        self.row_words = (self.dim + _DMA_BLOCK) // 4
        self.rows = T.alloc_shared((_STAGES, _PIECE, 4 * self.row_words), "uint8")
        self.words = T.view(self.rows, (_STAGES, _PIECE * self.row_words), "float32")
        self.pages = T.alloc_shared((_STAGES, _PIECE), "int32")
        self.factors_ub = T.alloc_shared((_STAGES, _PIECE), "float32")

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
            T.copy(self.table[request, first : first + count], self.pages[stage, :count])
            for i in T.serial(_PIECE):
                if i < count:
                    page = materialize(self.table[request, first + i])
                    if page >= 0 and page < cached:
                        used = slice(0, dim + SCALE_BYTES)
                        T.copy(self.page_means[page, used], self.rows[stage, i, used])

        with on_pipe("V", _MEANS + stage, _FACTORS + stage), T.SimdVF():
            pages = as_type(S.vld(self.pages[stage, 0]), "uint32")
            is_cached = S.vcmps(pages, T.cast(cached, "uint32"), op="lt")
            places = as_type(S.vmuls(S.vci(0, "int32"), self.row_words), "uint32")
            factors = S.vgather2(self.words[stage, dim // 4], places)
            S.vsts(self.factors_ub[stage, 0], S.vsel(factors, not_a_number(), is_cached))

        own = slice(target, target + count)
        with on_pipe("MTE3", _MEANS + stage, _FACTORS + stage):
            T.copy(self.rows[stage, :count, :dim], self.means[own, :], l2_cache_ctrl=KEEP_IN_L2)
            T.copy(self.factors_ub[stage, :count], self.factors[own], l2_cache_ctrl=KEEP_IN_L2)


@functools.cache
def gather_means(dim: int, cores: int) -> Program:
    """Only those that some row will score. Their pieces are dealt to the cores in turn."""
    rows, places = T.dynamic("rows, places")
    pages, requests, table_width = T.dynamic("pages, requests, table_width")
    stride = T.dynamic("means_stride", "int64")

    @T.prim_func
    def hisa_gather_means(
        means: T.Tensor((places, dim), "uint8"),
        factors: T.Tensor((places,), "float32"),
        plan: T.Tensor((FIELDS, rows), "int32"),
        page_means: T.StridedTensor((pages, dim + MEAN_TAIL_BYTES), (stride, 1), "uint8"),
        table: T.Tensor((requests, table_width), "int32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            gatherer = _Gatherer(means, factors, page_means, table)
            piece, turn = T.alloc_var("int32", init=core), T.alloc_var("int32", init=0)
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
                while piece * _PIECE < wanted:
                    first = materialize(piece * _PIECE)
                    count = materialize(T.min(_PIECE, wanted - first))
                    gatherer.gather(turn, request, first, count, first_mean + first)
                    turn = turn + 1
                    piece = piece + cores
                piece = piece - T.ceildiv(wanted, _PIECE)

    return hisa_gather_means
