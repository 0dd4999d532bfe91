"""Gives the candidates of each long row their full scores.

    scores[row, j] = scales[row, j] * sum_h weights[row, h] * relu(q[row, h] . k[slots[row, j]])

From L1 on this is the pipeline of `score.py`, so a key gets the bits of the exact mode. But the
vector cores bring the keys there, half of each tile each:

    vector cores  k   GM -MTE2-> UB -V-> UB -MTE3-+                +-> UB -V-> UB -MTE3-> GM
                                                  v                |
    cube core                                    L1 -MTE1-> L0B -M-> L0C -FIX

A vector core sums the heads of a tile two tiles after it sent its keys, so it never waits for them
to come back. A work item is up to eight tiles of one row. They go to the cores round-robin.
"""

import functools
from collections.abc import Callable

import tilelang.ascend.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.loaders import L0_STAGES, L1_STAGES
from cann_ops_tilelang.attention.hisa.ascend.plan import COLUMNS_TO_ESTIMATE, plan_type
from cann_ops_tilelang.attention.hisa.ascend.score import CubeCore, VectorCore, allocate_dots
from cann_ops_tilelang.attention.hisa.ascend.tiles import TILE

from .gather import KEYS_FREE, KEYS_READY, MAX_SLOTS, Gatherer

_LAG = 2  # tiles


class _CubeCore(CubeCore):
    @inline
    def run(self, turn: Scalar, step: Scalar, row: Scalar, first: Scalar, count: Scalar) -> None:
        self.load_group(turn, row)
        for i in T.serial(T.ceildiv(count, TILE)):
            load = materialize(step + i)
            with on_pipe("MTE1", self.l0_mutex + load % L0_STAGES):
                KEYS_READY.wait()
                T.copy(self.k_l1[load % L1_STAGES, :, :], self.k_l0[load % L0_STAGES, :, :])
                KEYS_FREE.post()
            self.score_tile(turn, load, load, row, 0, first // TILE + i)


class _VectorCore:
    def __init__(self, scorer: VectorCore, keys: Gatherer, slots: Buffer, scales: Buffer) -> None:
        self.scorer, self.keys, self.slots, self.scales = scorer, keys, slots, scales

    @inline
    def run(self, turn: Scalar, step: Scalar, row: Scalar, first: Scalar, count: Scalar) -> None:
        tiles = materialize(T.ceildiv(count, TILE))
        self.keys.load_slots(self.slots[row, first : first + count], count)
        self.scorer.load_group(turn, row)
        for i in T.serial(tiles + _LAG):
            if i < tiles:
                self._load_scales(step + i, row, first + i * TILE, count - i * TILE)
                self.keys.fetch(step + i, i, count)
                self.keys.send(step + i)
            if i >= _LAG:
                sent = materialize(step + i - _LAG)
                self.scorer.score_tile(turn, sent, sent, row, 0, first // TILE + i - _LAG)

    @inline
    def _load_scales(self, load: Scalar, row: Scalar, first: Scalar, left: Scalar) -> None:
        scorer, size = self.scorer, materialize(T.min(TILE, left))
        stage = load % scorer.stages
        with on_pipe("MTE2", scorer.mutex + stage):
            T.copy(self.scales[row, first : first + size], scorer.scale_ub[stage, :size])


@T.macro
def _walk(plan: Buffer, slots: Buffer, core: Scalar, cores: int, run: Callable[..., None]) -> None:
    """`turn` counts the work items that the AI core has run, and `step` their tiles."""
    rows, candidate_topk = slots.shape
    row_items = materialize(T.ceildiv(candidate_topk, MAX_SLOTS))
    turn, step = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)
    for number in T.serial(share(rows * row_items, core, cores)):
        work_item = number * cores + core
        row = materialize(T.truncdiv(work_item, row_items))
        if plan[COLUMNS_TO_ESTIMATE, row] > 0:
            first = materialize((work_item - row * row_items) * MAX_SLOTS)
            count = materialize(T.min(MAX_SLOTS, candidate_topk - first))
            run(turn, step, row, first, count)
            turn = turn + 1
            step = step + T.ceildiv(count, TILE)


@functools.cache
def rescore(heads: int, dim: int, page_size: int, cores: int) -> Program:
    rows, lines, candidate_topk, pages = T.dynamic("rows, lines, candidate_topk, pages")
    stride = T.dynamic("k_stride", "int64")

    @T.prim_func
    def hisa_rescore(
        scores: T.Tensor((rows, lines, LANES), "float32"),
        weights: T.Tensor((rows, heads), "float32"),
        q: T.Tensor((rows * heads, dim), "float8_e4m3fn"),
        plan: plan_type(rows),
        slots: T.Tensor((rows, candidate_topk), "int32"),
        scales: T.Tensor((rows, candidate_topk), "float32"),
        k: T.StridedTensor((pages, page_size, dim), (stride, dim, 1), "uint8"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            dots_ub = allocate_dots(heads)
            cube = _CubeCore(q, dots_ub, heads)

            with T.Cube():
                for _ in T.serial(L1_STAGES):
                    KEYS_FREE.post()
                _walk(plan, slots, core, cores, cube.run)
                cube.finish()

            with T.Vector() as half:
                scorer, keys = (
                    VectorCore(half, scores, weights, dots_ub),
                    Gatherer(half, k, cube.k_l1),
                )
                scorer.begin()
                keys.clear()
                _walk(plan, slots, core, cores, _VectorCore(scorer, keys, slots, scales).run)
                for _ in T.serial(L1_STAGES):  # leave the semaphore at zero for the next kernel
                    KEYS_FREE.wait()

    return hisa_rescore
