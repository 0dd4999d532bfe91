"""The online softmax of a vector core's heads. It turns a tile's scores into the cube's weights.

Its statistics have a lane for each head.
"""

import math
from dataclasses import dataclass

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    below,
    hardware_loop,
    materialize,
    on_pipe,
)
from cann_ops_tilelang._ascend.narrowing import rounded_pair
from cann_ops_tilelang.attention.mla.contract import LSE, MAX_HEADS, PLANES

from . import keys, rows
from .plan import TILE
from .rows import LOWEST, PEAK, TOTAL
from .steps import SCORES_FREE, SCORES_READY, WEIGHTS_READY, Exchange, Step
from .strips import Strips

_WEIGHTS, _SINKS, _STATISTICS = range(keys.FREE_MUTEX, keys.FREE_MUTEX + 3)
_FIRST_KEYS = (0, LANES)  # of the two registers of a head's scores


@dataclass(frozen=True)
class Heads:
    """A vector core's half of each group. Some may lie past the last head."""

    half: Scalar
    group: int
    all: Scalar

    @property
    def rows(self) -> int:
        return self.group // 2

    def first(self, group: Scalar) -> Scalar:
        return group * self.group + self.half * self.rows

    def count(self, group: Scalar) -> Scalar:
        return T.min(self.rows, self.all - self.first(group))


class Softmax:
    def __init__(self, heads: Heads, exchange: Exchange, statistics: Buffer, scale: Scalar) -> None:
        self.heads, self.exchange, self.statistics, self.scale = heads, exchange, statistics, scale
        self.weights = Strips.allocate(1, heads.rows, TILE)
        self.peak, self.total, self.of_tile = (T.alloc_shared((LANES,), "float32") for _ in "123")
        self.sinks = T.alloc_shared((2, LANES), "float32")  # of each group
        self.finished = T.alloc_shared((PLANES, LANES), "float32")
        # For the output, which is a step behind: its decay, and what normalises it at the end.
        # The decay is 0 at an item's first step.
        self.decay, self.norm = (T.alloc_shared((2, LANES), "float32") for _ in "12")

    @inline
    def start(self, sinks: Buffer, has_sinks: Scalar) -> None:
        with on_pipe("V", _SINKS), T.SimdVF():
            self._reset()
            S.vsts(self.of_tile[0], S.vdup(0.0, "float32"))
            for group in (0, 1):
                S.vsts(self.sinks[group, 0], S.vdup(-math.inf, "float32"))
        with on_pipe("MTE2", _SINKS):
            for group in T.serial(2 if self.heads.group * 2 >= MAX_HEADS else 1):
                first, count = self.heads.first(group), materialize(self.heads.count(group))
                if has_sinks != 0 and count > 0:
                    T.copy(sinks[first : first + count], self.sinks[group, :count])
        SCORES_FREE.post()

    @inline
    def _reset(self) -> None:
        S.vsts(self.peak[0], S.vdup(LOWEST, "float32"))
        S.vsts(self.total[0], S.vdup(0.0, "float32"))

    @inline
    def visit(self, step: Step) -> None:
        stage = materialize(step.number % 2)
        if step.has_keys:
            keys_left = materialize(step.keys_left)
            with on_pipe("V", _WEIGHTS):
                SCORES_READY.wait()
                with T.SimdVF():
                    self._weigh(keys_left, stage % 2)
                SCORES_FREE.post()
            with on_pipe("MTE3", _WEIGHTS):
                corner = step.key_stage, self.heads.half * self.heads.rows, 0
                self.weights.send(0, 0, self.exchange.weights, corner)
                WEIGHTS_READY.post()
        if step.is_last:
            self._finish(step, stage % 2)

    @inline
    def _weigh(self, keys_left: Scalar, stage: Scalar) -> None:
        """Keys past the list's end repeat its last, so they can't raise the peak."""
        scores = self.exchange.scores
        for head in hardware_loop(self.heads.rows):
            low, high = (S.vld(scores[0, head, first]) for first in _FIRST_KEYS)
            S.vsts(self.of_tile[head], S.vcmax(S.vmax(low, high)), dist="ONEPT_B32")
        S.mem_bar("VST_VLD")
        before = S.vld(self.peak[0])
        peaks = S.vmax(before, S.vld(self.of_tile[0]))
        decay = rows.exponential(before, peaks, self.scale, S.vcmps(before, LOWEST, op="ne"))
        S.vsts(self.peak[0], peaks)
        S.vsts(self.decay[stage, 0], decay)
        S.mem_bar("VV_ALL")
        listed = [below(first, keys_left) for first in _FIRST_KEYS]
        for head in hardware_loop(self.heads.rows):
            peak = S.vld(self.peak[head], "BRC_B32")
            low, high = (
                rows.exponential(S.vld(scores[0, head, first]), peak, self.scale, mask)
                for first, mask in zip(_FIRST_KEYS, listed, strict=True)
            )
            S.vsts(self.of_tile[head], S.vcadd(S.vadd(low, high)), dist="ONEPT_B32")
            self.weights.store(rounded_pair(low, high), 0, head, 0)  # the total keeps a NaN
        S.mem_bar("VST_VLD")
        S.vsts(self.total[0], S.vadd(S.vmul(S.vld(self.total[0]), decay), S.vld(self.of_tile[0])))

    @inline
    def _finish(self, step: Step, stage: Scalar) -> None:
        group = materialize(step.items.group(step.item))
        with on_pipe("V", _SINKS, _STATISTICS), T.SimdVF():
            peak, total = S.vld(self.peak[0]), S.vld(self.total[0])
            lse, norm = rows.finish(peak, total, S.vld(self.sinks[group % 2, 0]), self.scale)
            S.vsts(self.norm[stage, 0], norm)
            for plane, values in ((LSE, lse), (PEAK, peak), (TOTAL, total)):
                S.vsts(self.finished[plane, 0], values)
            S.mem_bar("VLD_VST")
            self._reset()
        first, count = self.heads.first(group), materialize(self.heads.count(group))
        if count > 0:
            with on_pipe("MTE3", _STATISTICS):
                own = slice(None), step.items.row(step.item), slice(first, first + count)
                T.copy(self.finished[:, :count], self.statistics[own], l2_cache_ctrl=KEEP_IN_L2)
