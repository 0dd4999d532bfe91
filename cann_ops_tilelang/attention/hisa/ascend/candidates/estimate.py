"""Estimates every key of the long rows: one GEMM for up to 64 rows that have the same keys.

    ranks[row, j] = the 16-bit rank of k_scale[j] * (summed[row] . k[j]), rounded to BF16

The columns j count from the row's `ORIGIN`. Those outside its window may get anything. The pipeline
is that of `score.py`, with rows in place of heads, and each vector core takes half of the rows:

    cube core     summed   GM -MTE2-> L1 -MTE1-> L0A -+
                  k        GM -MTE2-> L1 -MTE1-> L0B -+-M-> L0C -FIX-+
                                                                     v
    vector cores  dots                                              UB -+
                  k_scale                                GM -MTE2-> UB -+-V-> UB -MTE3-> GM
"""

import functools
from typing import Any

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_l0c_layout

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    SHORT_LANES,
    Buffer,
    Scalar,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
)
from cann_ops_tilelang._ascend.semaphores import Semaphore
from cann_ops_tilelang._ascend.topk.ranks import short_ranks_of
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.loaders import L0_STAGES, KeyLoader, ScaleLoader
from cann_ops_tilelang.attention.hisa.ascend.plan import COLUMNS_TO_ESTIMATE, ORIGIN, plan_type
from cann_ops_tilelang.attention.hisa.ascend.tiles import TILE, Contiguous, Storage

_GROUP = 64  # rows; four stages of their dot products with a tile fill L0C
_HALF = _GROUP // 2
_STAGES = 4  # in L0C and in UB
_LINES = TILE // LANES  # copies out of L0C for a tile, as PTO takes none that is wider than high

# Mutexes, one for each of up to four stages: the cube core's, then a vector core's.
_Q_L1, _Q_L0, _K_L0, _K_L1, _DOTS_L0 = range(0, 20, 4)
_SCALES, _RANKS = range(0, 8, 4)

# Semaphores between the cores, counting stages of dot products in UB.
_DOTS_READY, _DOTS_FREE = Semaphore(0, "FIX", "V"), Semaphore(1, "V", "FIX")


def ranks_type(rows: Scalar) -> Any:
    """An NPU has few operators for uint16, so the workspace is int16."""
    return T.Tensor((rows, T.dynamic("ranks_width")), "int16")


class _CubeCore(KeyLoader):
    def __init__(self, summed: Buffer, dots_ub: Buffer) -> None:
        self.summed, self.dots_ub, dim = summed, dots_ub, int(summed.shape[1])
        super().__init__(dim, _K_L1, _K_L0)
        self.q_l1 = T.alloc_l1((L0_STAGES, _GROUP, dim), summed.dtype)
        self.q_l0 = T.alloc_l0a((L0_STAGES, _GROUP, dim), summed.dtype)
        self.dots_l0 = T.alloc_l0c((_STAGES, _GROUP, TILE), "float32")
        self.lines_l0 = T.view(self.dots_l0, (_STAGES * _LINES, _GROUP, LANES))
        T.annotate_layout({self.lines_l0: make_ascend_l0c_layout(self.lines_l0)})

    @inline
    def clear(self) -> None:
        """A small group is multiplied whole, as a short tile is."""
        for stage in T.serial(L0_STAGES):
            T.clear(self.q_l1[stage, :, :])
        self.clear_tiles()

    @inline
    def load_group(self, turn: Scalar, first_row: Scalar, members: Scalar) -> None:
        stage = turn % L0_STAGES
        T.assume(members > 0 and first_row + members <= self.summed.shape[0])
        with on_pipe("MTE2", _Q_L1 + stage):
            T.copy(self.summed[first_row : first_row + members, :], self.q_l1[stage, :members, :])
        with on_pipe("MTE1", _Q_L1 + stage, _Q_L0 + stage):
            T.copy(self.q_l1[stage, :, :], self.q_l0[stage, :, :])

    @inline
    def estimate_tile(
        self, turn: Scalar, step: Scalar, first_row: Scalar, members: Scalar, tile: Scalar
    ) -> None:
        q_stage, k_stage, stage = turn % L0_STAGES, step % L0_STAGES, step % _STAGES
        with on_pipe("M", _Q_L0 + q_stage, _K_L0 + k_stage, _DOTS_L0 + stage):
            T.gemm(
                self.q_l0[q_stage, :, :],
                self.k_l0[k_stage, :, :],
                self.dots_l0[stage, :, :],
                transpose_B=True,
                clear_accum=True,
            )
        with on_pipe("FIX", _DOTS_L0 + stage):
            _DOTS_FREE.wait()
            for line in T.serial(_LINES):
                T.dual_copy(
                    self.lines_l0[stage * _LINES + line, :, :], self.dots_ub[stage, line, :, :]
                )
            _DOTS_READY.post()


class _VectorCore(ScaleLoader):
    def __init__(self, half: Scalar, ranks: Buffer, dots_ub: Buffer) -> None:
        self.half, self.ranks, self.dots_ub = half, ranks, dots_ub
        super().__init__(_STAGES, TILE, _SCALES)
        self.ranks_ub = T.alloc_shared((_STAGES, _HALF, TILE), "int16")

    def load_group(self, turn: Scalar, first_row: Scalar, members: Scalar) -> None:
        """The weights are in the summed queries already."""

    @inline
    def _rank(self, stage: Scalar, count: Scalar) -> None:
        scales = S.alloc_local((_LINES,), "float32")
        for i in T.unroll(_LINES, explicit=True):
            scales[i] = S.vld(self.scale_ub[stage, i * LANES])
        for member in hardware_loop(count):
            for i in T.unroll(TILE // SHORT_LANES, explicit=True):
                first, second = (
                    S.vmul(S.vld(self.dots_ub[stage, j, member, 0]), scales[j])
                    for j in (2 * i, 2 * i + 1)
                )
                ranks = short_ranks_of(first, second)
                S.vsts(self.ranks_ub[stage, member, i * SHORT_LANES], ranks, dist="NORM_B16")

    @inline
    def estimate_tile(
        self, turn: Scalar, step: Scalar, first_row: Scalar, members: Scalar, tile: Scalar
    ) -> None:
        stage, row = step % _STAGES, materialize(first_row + self.half * _HALF)
        count = materialize(T.max(T.min(members - self.half * _HALF, _HALF), 0))
        with on_pipe("V", _SCALES + stage, _RANKS + stage):
            _DOTS_READY.wait()
            with T.SimdVF():
                self._rank(stage, count)
            _DOTS_FREE.post()
        if count > 0:
            with on_pipe("MTE3", _RANKS + stage):
                T.copy(
                    self.ranks_ub[stage, :count, :],
                    self.ranks[row : row + count, tile * TILE : (tile + 1) * TILE],
                    l2_cache_ctrl=KEEP_IN_L2,
                )


@T.macro
def _walk(
    plan: Buffer, storage: Storage, core: Scalar, cores: int, visitor: _CubeCore | _VectorCore
) -> None:
    """Visit one AI core's tiles. The tiles of all row groups go to the cores round-robin.

    A row group is up to 64 neighbours with the same origin. Nothing after its last key is loaded.
    """
    rows = plan.shape[1]
    row, columns = T.alloc_var("int32", init=0), T.alloc_var("int32")
    tile = T.alloc_var("int32", init=core)
    turn, step = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)

    while row < rows:
        first_row, origin = materialize(row), materialize(plan[ORIGIN, row])
        columns = 0
        while row < T.min(first_row + _GROUP, rows) and plan[ORIGIN, row] == origin:
            columns = T.max(columns, plan[COLUMNS_TO_ESTIMATE, row])
            row = row + 1
        members, tiles = materialize(row - first_row), materialize(T.ceildiv(columns, TILE))
        if tile < tiles:
            turn = turn + 1
            visitor.load_group(turn, first_row, members)
        while tile < tiles:
            keys = origin, tile * TILE, materialize(T.min(TILE, columns - tile * TILE))
            visitor.load_tile(step, functools.partial(storage.read_span, visitor, step, *keys))
            visitor.estimate_tile(turn, step, first_row, members, tile)
            step = step + 1
            tile = tile + cores
        tile = tile - tiles


@T.macro
def estimate(ranks: Buffer, summed: Buffer, plan: Buffer, storage: Storage, cores: int) -> None:
    """The whole body of an estimating kernel."""
    schedule_by_hand()
    with T.Kernel(cores) as core:
        dots_ub = T.alloc_shared((_STAGES, _LINES, _HALF, LANES), "float32")
        cube = _CubeCore(summed, dots_ub)

        with T.Cube():
            cube.clear()
            _walk(plan, storage, core, cores, cube)
            for _ in T.serial(_STAGES):  # leave the semaphores at zero for the next kernel
                _DOTS_FREE.wait()

        with T.Vector() as half:
            vector = _VectorCore(half, ranks, dots_ub)
            for _ in T.serial(_STAGES):
                _DOTS_FREE.post()
            _walk(plan, storage, core, cores, vector)


@functools.cache
def estimate_keys(dim: int, cores: int) -> Program:
    rows, keys = T.dynamic("rows, keys")

    @T.prim_func
    def hisa_estimate_keys(
        ranks: ranks_type(rows),
        summed: T.Tensor((rows, dim), "float8_e4m3fn"),
        plan: plan_type(rows),
        k: T.Tensor((keys, dim), "float8_e4m3fn"),
        k_scale: T.Tensor((keys,), "float32"),
    ) -> None:
        estimate(ranks, summed, plan, Contiguous(k, k_scale), cores)

    return hisa_estimate_keys
