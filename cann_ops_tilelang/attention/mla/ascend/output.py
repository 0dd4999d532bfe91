"""Accumulates a vector core's heads of the output, tile by tile, and writes them.

    O = rescale * O + P V

The cube core could keep O for as long as no row's maximum rises. With O here, no branch depends on
a score, and the cube core never waits for a vector core's decision.
"""

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    Vector,
    hardware_loop,
    materialize,
    on_pipe,
    short,
)
from cann_ops_tilelang._ascend.narrowing import narrowed_pair
from cann_ops_tilelang._ascend.sparse.keys import OUTBOX, OUTBOX_STAGES
from cann_ops_tilelang._ascend.sparse.operands import PANEL
from cann_ops_tilelang._ascend.sparse.steps import Step
from cann_ops_tilelang._ascend.sparse.strips import Strips
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM

from .exchange import PANELS, SUM_STAGES, SUMS_FREE, SUMS_READY
from .softmax import Softmax


class Output:
    """UB is full, so results leave through the keys' outbox, a panel at a time."""

    def __init__(self, softmax: Softmax, outbox: Strips, out: Buffer, partial_out: Buffer) -> None:
        self.softmax, self.heads, self.outbox = softmax, softmax.heads, outbox
        self.out, self.partial_out = out, partial_out
        self.values = T.alloc_shared((self.heads.rows, LATENT_DIM), "float32")

    def start(self) -> None:
        for _ in range(SUM_STAGES):
            SUMS_FREE.post()

    @inline
    def visit(self, step: Step) -> None:
        stage = materialize(step.number % 2)
        if step.is_last:
            if step.items.splits == 1:
                self._finish(step, stage % 2, self.out)
            else:
                self._finish(step, stage % 2, self.partial_out)
        elif step.has_keys:
            for panel in T.serial(PANELS):
                SUMS_READY.wait()
                with T.SimdVF():
                    for head in hardware_loop(self.heads.rows):
                        for i, values in enumerate(self._updated(stage % 2, short(panel), head)):
                            S.vsts(self.values[head, short(panel) * PANEL + i * LANES], values)
                SUMS_FREE.post()

    @inline
    def _updated(self, stage: Scalar, panel: Scalar, head: Scalar) -> list[Vector]:
        """A `rescale` of 0 drops what the previous work item has left, even NaN."""
        rescale = S.vld(self.softmax.rescale[stage, head], "BRC_B32")
        is_kept, sums = S.vcmps(rescale, 0.0, op="ne"), self.softmax.exchange.sums
        return [
            S.vadd(
                S.vmul(S.vld(self.values[head, panel * PANEL + first]), rescale, is_kept),
                S.vld(sums[panel % SUM_STAGES, head, first]),
            )
            for first in range(0, PANEL, LANES)
        ]

    @inline
    def _finish(self, step: Step, stage: Scalar, target: Buffer) -> None:
        row, group = (
            materialize(step.items.row(step.item)),
            materialize(step.items.group(step.item)),
        )
        first, count = self.heads.first(group), materialize(self.heads.count(group))
        staged = self.outbox.as_rows(self.heads.rows, PANEL, target.dtype)
        for panel in T.serial(PANELS):
            with on_pipe("V", OUTBOX + panel % OUTBOX_STAGES):
                if step.has_keys:
                    SUMS_READY.wait()
                    with T.SimdVF():
                        for head in hardware_loop(self.heads.rows):
                            norm = S.vld(self.softmax.norm[stage, head], "BRC_B32")
                            sums = self._updated(stage, short(panel), head)
                            _stage(staged, short(panel), head, [S.vmul(x, norm) for x in sums])
                    SUMS_FREE.post()
                else:
                    with T.SimdVF():
                        for head in hardware_loop(self.heads.rows):
                            _stage(staged, short(panel), head, [S.vdup(0.0, "float32")] * 2)
            if count > 0:
                with on_pipe("MTE3", OUTBOX + panel % OUTBOX_STAGES):
                    T.copy(
                        staged[panel % OUTBOX_STAGES, :count, :],
                        target[row, first : first + count, panel * PANEL : (panel + 1) * PANEL],
                        l2_cache_ctrl=KEEP_IN_L2 if target.dtype == "float32" else None,
                    )


@T.macro
def _stage(staged: Buffer, panel: Scalar, head: Scalar, registers: list[Vector]) -> None:
    if staged.dtype == "float32":
        for i, values in enumerate(registers):
            S.vsts(staged[panel % OUTBOX_STAGES, head, i * LANES], values)
    else:
        S.vsts(staged[panel % OUTBOX_STAGES, head, 0], narrowed_pair(*registers), dist="NORM_B16")
