"""The online softmax of a vector core's heads, which turns a tile's scores into the cube core's P.

    new_max = max(row_max, max S)        rescale = exp((row_max - new_max) * scale)
    P = exp((S - new_max) * scale)       row_sum = rescale * row_sum + sum P

The statistics have a lane for each head.
"""

import math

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
from cann_ops_tilelang._ascend.sparse import keys
from cann_ops_tilelang._ascend.sparse.steps import Heads, Step
from cann_ops_tilelang._ascend.sparse.strips import Strips
from cann_ops_tilelang.attention.mla.contract import LSE, MAX_HEADS, PLANES

from . import row_stats
from .exchange import PROBS_READY, SCORES_FREE, SCORES_READY, Exchange
from .plan import TILE
from .row_stats import LOWEST, ROW_MAX, ROW_SUM

_PROBS, _SINKS, _STATISTICS = range(keys.FREE_MUTEX, keys.FREE_MUTEX + 3)
_FIRST_KEYS = (0, LANES)  # of the two registers of a head's scores


class Softmax:
    def __init__(self, heads: Heads, exchange: Exchange, statistics: Buffer, scale: Scalar) -> None:
        self.heads, self.exchange, self.statistics, self.scale = heads, exchange, statistics, scale
        self.probs = Strips.allocate(1, heads.rows, TILE)
        self.row_max, self.row_sum, self.of_tile = (
            T.alloc_shared((LANES,), "float32") for _ in "123"
        )
        self.sinks = T.alloc_shared((2, LANES), "float32")  # of each group
        self.finished = T.alloc_shared((PLANES, LANES), "float32")
        # The factors for `Output`, which is a step behind. `rescale` is 0 at a work item's first
        # step, and `norm` normalises the output after its last.
        self.rescale, self.norm = (T.alloc_shared((2, LANES), "float32") for _ in "12")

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
        S.vsts(self.row_max[0], S.vdup(LOWEST, "float32"))
        S.vsts(self.row_sum[0], S.vdup(0.0, "float32"))

    @inline
    def visit(self, step: Step) -> None:
        stage = materialize(step.number % 2)
        if step.has_keys:
            keys_left = materialize(step.listed)
            with on_pipe("V", _PROBS):
                SCORES_READY.wait()
                with T.SimdVF():
                    self._exponentiate(keys_left, stage % 2)
                SCORES_FREE.post()
            with on_pipe("MTE3", _PROBS):
                corner = step.key_stage, self.heads.half * self.heads.rows, 0
                self.probs.send(0, 0, self.exchange.probs, corner)
                PROBS_READY.post()
        if step.is_last:
            self._finish(step, stage % 2)

    @inline
    def _exponentiate(self, keys_left: Scalar, stage: Scalar) -> None:
        """Keys past the list's end repeat its last, so they can't raise the maximum."""
        scores = self.exchange.scores
        for head in hardware_loop(self.heads.rows):
            low, high = (S.vld(scores[0, head, first]) for first in _FIRST_KEYS)
            S.vsts(self.of_tile[head], S.vcmax(S.vmax(low, high)), dist="ONEPT_B32")
        S.mem_bar("VST_VLD")
        before = S.vld(self.row_max[0])
        new_max = S.vmax(before, S.vld(self.of_tile[0]))
        rescale = row_stats.exponential(
            before, new_max, self.scale, S.vcmps(before, LOWEST, op="ne")
        )
        S.vsts(self.row_max[0], new_max)
        S.vsts(self.rescale[stage, 0], rescale)
        S.mem_bar("VV_ALL")
        listed = [below(first, keys_left) for first in _FIRST_KEYS]
        for head in hardware_loop(self.heads.rows):
            row_max = S.vld(self.row_max[head], "BRC_B32")
            low, high = (
                row_stats.exponential(S.vld(scores[0, head, first]), row_max, self.scale, mask)
                for first, mask in zip(_FIRST_KEYS, listed, strict=True)
            )
            S.vsts(self.of_tile[head], S.vcadd(S.vadd(low, high)), dist="ONEPT_B32")
            self.probs.store(rounded_pair(low, high), 0, head, 0)  # `row_sum` keeps a NaN
        S.mem_bar("VST_VLD")
        S.vsts(
            self.row_sum[0], S.vadd(S.vmul(S.vld(self.row_sum[0]), rescale), S.vld(self.of_tile[0]))
        )

    @inline
    def _finish(self, step: Step, stage: Scalar) -> None:
        group = materialize(step.items.group(step.item))
        with on_pipe("V", _SINKS, _STATISTICS), T.SimdVF():
            row_max, row_sum = S.vld(self.row_max[0]), S.vld(self.row_sum[0])
            lse, norm = row_stats.finish(
                row_max, row_sum, S.vld(self.sinks[group % 2, 0]), self.scale
            )
            S.vsts(self.norm[stage, 0], norm)
            for plane, values in ((LSE, lse), (ROW_MAX, row_max), (ROW_SUM, row_sum)):
                S.vsts(self.finished[plane, 0], values)
            S.mem_bar("VLD_VST")
            self._reset()
        first, count = self.heads.first(group), materialize(self.heads.count(group))
        if count > 0:
            with on_pipe("MTE3", _STATISTICS):
                own = slice(None), step.items.row(step.item), slice(first, first + count)
                T.copy(self.finished[:, :count], self.statistics[own], l2_cache_ctrl=KEEP_IN_L2)
