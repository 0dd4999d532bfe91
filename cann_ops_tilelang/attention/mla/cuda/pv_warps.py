"""The forward pass's PV warps, which hold the output in registers.

    O = rescale * O + P V

For each stage they wait until the QK warps have left `P` and `rescale` in it, multiply, and then
refill it (`producer.py`). A stage with new queries ends the work item before. Its `rescale`
normalises that item's output, which the warps then write.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import hoisting, mma, tiles
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, warp_index
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.mla.cuda.producer import Producer, before_refill, refill
from cann_ops_tilelang.attention.mla.cuda.stages import KEYS


@dataclass(frozen=True)
class _Warp:
    """A warp has 16 heads of the output, and some of the panels that its team fetches."""

    producer: Producer
    out: Buffer
    partial_out: Buffer

    @property
    def first_head(self) -> Expr:
        return warp_index() % self.producer.ring.shape.head_blocks * WARP_ROWS

    @property
    def panels(self) -> int:
        warps = self.producer.team.threads // 32
        return self.producer.team_panels.count * self.producer.ring.shape.head_blocks // warps

    @property
    def first_panel(self) -> Expr:
        part = self.producer.team.thread // 32 // self.producer.ring.shape.head_blocks
        return self.producer.team_panels.first + part * self.panels

    def columns(self, stage: Expr) -> Tile:
        return self.producer.ring.tile(stage).panel(self.first_panel)


@T.macro
def run(producer: Producer, out: Buffer, partial_out: Buffer) -> None:
    """On their first turn round the ring, the warps only fill it."""
    warp, ring = _Warp(producer, out, partial_out), producer.ring
    output = T.alloc_local((warp.panels * PANEL // 2,), T.float32)
    stage, fetched, step = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
    stage = 0
    fetched = 0
    step = 0
    mma.clear(output)
    while step < producer.sources.items.count:
        hoisting.stop()
        if fetched == ring.shape.stages:
            ring.scored(producer.team.index, stage).sync()
            step = ring.steps[producer.team.index, stage]
            _rescale(warp, output, stage)
        if step == KEYS:
            probabilities = ring.probabilities(stage).from_row(warp.first_head)
            values = warp.columns(stage).transpose()
            ring.cores.gemm(probabilities, values, output, ring.shape.keys, add=True)
            before_refill(producer, stage)
            ring.cores.wait(output)
        else:
            before_refill(producer, stage)
            # A CTA's work items are `ctas` apart, and its first has none before it.
            if step >= producer.sources.ctas:
                _write(warp, output, stage, step - producer.sources.ctas)
            mma.clear(output)
            # Without this wait, the compiler would turn the clearing into a select at every step.
            ring.cores.wait(output)
        has_steps_left = materialize(T.cast(producer.has_steps_left, T.int32))
        if has_steps_left != 0:
            refill(producer, stage, is_first=fetched == 0)
        stage = ring.after(stage)
        fetched = T.min(fetched + 1, ring.shape.stages)


@T.macro
def _rescale(warp: _Warp, output: Buffer, stage: Expr) -> None:
    """Most tiles raise no row's maximum, and then the warp skips the multiplications."""
    table = warp.producer.ring.rescale
    factors = [materialize(table[stage, warp.first_head + mma.own_row(half)]) for half in HALVES]
    if T.any_sync((factors[0] != 1) | (factors[1] != 1)) != 0:
        for octet in T.unroll(output.shape[0] // 4):
            for half in HALVES:
                for i in T.unroll(2):
                    output[register(half, octet, i)] *= factors[half]


@T.macro
def _write(warp: _Warp, output: Buffer, stage: Expr, item: Expr) -> None:
    """The whole output goes out in BF16, by way of the stage. That of a split stays in FP32."""
    ring, items, heads = warp.producer.ring, warp.producer.sources.items, warp.out.shape[1]
    query, split, group = map(materialize, items.decode(item))
    groups_first, end_head = items.heads_of(group)
    first_head, first_column = groups_first + warp.first_head, warp.first_panel * PANEL
    if items.splits == 1:
        staged = warp.columns(stage).from_row(warp.first_head)
        corner = query, first_head, first_column
        mma.store_global(ring.cores, output, staged, warp.out, corner, end_head)
    else:
        for half in HALVES:
            head = first_head + mma.own_row(half)
            if head < end_head:
                row = materialize(query * heads + head)
                for octet in T.unroll(output.shape[0] // 4):
                    for i in T.vectorized(2):
                        column = first_column + tiles.own_column(octet, i)
                        warp.partial_out[row, split, column] = output[register(half, octet, i)]
