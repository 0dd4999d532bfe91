"""Adds up a vector core's heads of the output, tile by tile, and writes them.

The cube could keep the sums for as long as no peak rises. But the vector cores have time to spare,
and this way no branch depends on a score.
"""

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    hardware_loop,
    on_pipe,
    pinned,
    short,
)
from cann_ops_tilelang._ascend.narrowing import narrowed_pair
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM

from .keys import OUTBOX, OUTBOX_STAGES
from .plan import PANEL
from .softmax import Softmax
from .steps import PANELS, SUM_STAGES, SUMS_FREE, SUMS_READY, Step
from .strips import Strips

_BATCH = 8  # heads, which fit a stage of the outbox in FP32


class Output:
    """UB is full, so results leave through the keys' outbox."""

    def __init__(self, softmax: Softmax, outbox: Strips, out: Buffer, partials: Buffer) -> None:
        self.softmax, self.heads, self.out, self.partials = softmax, softmax.heads, out, partials
        self.values = T.alloc_shared((self.heads.rows, LATENT_DIM), "float32")
        self.outbox = outbox

    @inline
    def start(self) -> None:
        with T.SimdVF():
            for head in hardware_loop(self.heads.rows):
                self._clear(head)
        for _ in T.serial(SUM_STAGES):
            SUMS_FREE.post()

    @inline
    def _clear(self, head: Scalar) -> None:
        zero = S.vdup(0.0, "float32")
        for column in tuple(range(0, LATENT_DIM, LANES)):
            S.vsts(self.values[head, column], zero)

    @inline
    def visit(self, step: Step) -> None:
        stage = pinned(step.number % 2)
        if step.has_keys:
            for panel in T.serial(PANELS):
                SUMS_READY.wait()
                with T.SimdVF():
                    self._add(short(panel), stage % 2)
                SUMS_FREE.post()
        if step.is_last:
            if step.items.splits == 1:
                self._write(step, stage % 2, self.out)
            else:
                self._write(step, stage % 2, self.partials)

    @inline
    def _add(self, panel: Scalar, stage: Scalar) -> None:
        value = S.alloc_local((PANEL // LANES,), "float32")
        for head in hardware_loop(self.heads.rows):
            decay = S.vld(self.softmax.decay[stage, head], "BRC_B32")
            for i in tuple(range(PANEL // LANES)):
                place = head, panel * PANEL + i * LANES
                added = S.vld(self.softmax.exchange.sums[panel % SUM_STAGES, head, i * LANES])
                value[i] = S.vld(self.values[place])
                S.vmadd(value[i], decay, added)
                S.vsts(self.values[place], value[i])

    @inline
    def _write(self, step: Step, stage: Scalar, target: Buffer) -> None:
        row, group = pinned(step.items.row(step.item)), pinned(step.items.group(step.item))
        staged = self.outbox.as_rows(_BATCH, LATENT_DIM, target.dtype)
        for batch in T.serial(self.heads.rows // _BATCH):
            out_stage = batch % OUTBOX_STAGES
            with on_pipe("V", OUTBOX + out_stage), T.SimdVF():
                for i in hardware_loop(_BATCH):
                    head = short(batch) * _BATCH + i
                    norm = S.vld(self.softmax.norm[stage, head], "BRC_B32")
                    for column in tuple(range(0, LATENT_DIM, 2 * LANES)):
                        low, high = (
                            S.vmul(S.vld(self.values[head, column + first]), norm)
                            for first in (0, LANES)
                        )
                        if target.dtype == "float32":
                            S.vsts(staged[out_stage, i, column], low)
                            S.vsts(staged[out_stage, i, column + LANES], high)
                        else:
                            both = narrowed_pair(low, high)
                            S.vsts(staged[out_stage, i, column], both, dist="NORM_B16")
                S.mem_bar("VLD_VST")
                for i in hardware_loop(_BATCH):
                    self._clear(short(batch) * _BATCH + i)
            first = self.heads.first(group) + batch * _BATCH
            count = pinned(T.min(_BATCH, self.heads.all - first))
            if count > 0:
                with on_pipe("MTE3", OUTBOX + out_stage):
                    cached = KEEP_IN_L2 if target.dtype == "float32" else None
                    own = row, slice(first, first + count), slice(None)
                    T.copy(staged[out_stage, :count, :], target[own], l2_cache_ctrl=cached)
