"""Each row's loss, and its gradient G by the scores. A vector core holds a whole row in UB.

    p = target[columns] / sum(target[columns])
    loss = row_weight * sum(p * (log p - log_softmax(scores)))
    G = row_weight * (softmax(scores) - p)

A row *counts* unless its weight or all its targets are 0. If it doesn't, its entry of `counted`
is 0 and not its length, so the next kernel reads nothing of it.
"""

import functools

import tilelang.ascend.language as T
import torch
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Scalar,
    Vector,
    hardware_loop,
    lane_sum,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.contract import MAX_INDICES

_STAGES = 2
_INPUTS, _OUTPUTS = 0, _STAGES  # mutexes
_LOWEST = torch.finfo(torch.float32).min


def _divide(a: Vector, b: Vector) -> Vector:
    return S.vdiv(a, b, precision="ftz_true")


class _Row:
    """The buffers in UB, and three passes over them. `values` holds the target, and then G."""

    def __init__(self) -> None:
        self.scores = T.alloc_shared((_STAGES, MAX_INDICES), "float32")
        self.columns = T.alloc_shared((_STAGES, MAX_INDICES), "uint32")
        self.target = T.alloc_shared((_STAGES, MAX_INDICES), "float32")
        self.values = T.alloc_shared((MAX_INDICES,), "float32")
        self.loss, self.counted = T.alloc_shared((8,), "float32"), T.alloc_shared((8,), "int32")

    @inline
    def compute(self, stage: Scalar, length: Scalar, row_weight: Scalar) -> None:
        top, gain = self._maxima(stage, length)
        S.mem_bar("VST_VLD")
        row_sum, total = self._sums(stage, length, top, gain)
        S.mem_bar("VLD_VST")

        loss, log_sum = S.alloc_var("float32"), S.vln(row_sum)
        loss = S.vdup(0.0, "float32")
        for i in hardware_loop(T.ceildiv(length, LANES)):
            listed = S.update_mask(length - i * LANES)
            shifted = S.vsub(S.vld(self.scores[stage, i * LANES]), top)
            p = _divide(S.vmul(S.vld(self.values[i * LANES]), gain), total)
            log_ratio = S.vsub(S.vln(p), S.vsub(shifted, log_sum))
            loss = S.vadd(loss, S.vmul(p, log_ratio, S.vcmps(p, 0.0, listed, "ne")))
            excess = S.vsub(_divide(S.vexp(shifted), row_sum), p)
            S.vsts(self.values[i * LANES], S.vmuls(excess, row_weight, listed))

        is_weighted = S.vcmps(S.vdup(row_weight, "float32"), 0.0, op="ne")
        counts = S.vcmps(total, 0.0, is_weighted, "ne")
        S.vsts(self.loss[0], S.vmuls(lane_sum(loss), row_weight, counts), dist="ONEPT_B32")
        S.vsts(self.counted[0], S.vdup(length, "int32", counts), dist="ONEPT_B32")

    @inline
    def _maxima(self, stage: Scalar, length: Scalar) -> tuple[Vector, Vector]:
        """The top score, and a power of two by which the target neither overflows nor flushes."""
        top, most = S.alloc_var("float32"), S.alloc_var("float32")
        top = S.vdup(_LOWEST, "float32")
        most = S.vdup(0.0, "float32")
        for i in hardware_loop(T.ceildiv(length, LANES)):
            listed = S.update_mask(length - i * LANES)
            target = S.vgather2(
                self.target[stage, 0], S.vld(self.columns[stage, i * LANES]), listed
            )
            S.vsts(self.values[i * LANES], target)
            most = S.vsel(S.vmax(most, target), most, listed)
            top = S.vsel(S.vmax(top, S.vld(self.scores[stage, i * LANES])), top, listed)
        is_small = S.vcmps(S.vdupv(S.vcmax(most)), 1.0, op="lt")
        gain = S.vsel(S.vdup(2.0**40, "float32"), S.vdup(2.0**-16, "float32"), is_small)
        return S.vdupv(S.vcmax(top)), gain

    @inline
    def _sums(
        self, stage: Scalar, length: Scalar, top: Vector, gain: Vector
    ) -> tuple[Vector, Vector]:
        """Of the exponentials, and of the target."""
        row_sum, total = S.alloc_var("float32"), S.alloc_var("float32")
        row_sum = S.vdup(0.0, "float32")
        total = S.vdup(0.0, "float32")
        for i in hardware_loop(T.ceildiv(length, LANES)):
            listed = S.update_mask(length - i * LANES)
            shifted = S.vsub(S.vld(self.scores[stage, i * LANES]), top)
            row_sum = S.vadd(row_sum, S.vexp(shifted, listed))
            total = S.vadd(total, S.vmul(S.vld(self.values[i * LANES]), gain, listed))
        return lane_sum(row_sum), lane_sum(total)


@functools.cache
def row_losses_program(cores: int) -> Program:
    """It writes G over the scores."""
    queries, picks, width = T.dynamic("queries, picks, width")

    @T.prim_func
    def loss_rows(
        row_losses: T.Tensor((queries,), "float32"),
        counted: T.Tensor((queries,), "int32"),
        scores: T.Tensor((queries, width), "float32"),
        columns: T.Tensor((queries, width), "uint32"),
        lengths: T.Tensor((queries,), "int32"),
        target: T.Tensor((queries, picks), "float32"),
        row_weights: T.Tensor((queries,), "float32"),
        has_row_weights: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            row = _Row()
            for turn in T.serial(share(queries, core, cores)):
                query, stage = materialize(turn * cores + core), turn % _STAGES
                length = materialize(lengths[query])
                weight = materialize(T.if_then_else(has_row_weights != 0, row_weights[query], 1.0))
                with on_pipe("MTE2", _INPUTS + stage):
                    T.copy(scores[query, :length], row.scores[stage, :length])
                    T.copy(columns[query, :length], row.columns[stage, :length])
                    T.copy(target[query, :], row.target[stage, :picks])
                with on_pipe("V", _INPUTS + stage, _OUTPUTS), T.SimdVF():
                    row.compute(stage, length, weight)
                with on_pipe("MTE3", _OUTPUTS):
                    own = slice(query, query + 1)
                    T.copy(row.values[:length], scores[query, :length], l2_cache_ctrl=KEEP_IN_L2)
                    T.copy(row.loss[:1], row_losses[own], l2_cache_ctrl=KEEP_IN_L2)
                    T.copy(row.counted[:1], counted[own], l2_cache_ctrl=KEEP_IN_L2)

    return loss_rows
