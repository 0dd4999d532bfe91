"""A CTA's part of the projection, for a tile of tokens:

    dots[row, token] = sum over the CTA's slice of weight[row] * r,    and the sum of r * r

A GEMM warp has half of each panel of one stream, and keeps its columns of the weight in registers
as the MMA's operand A. A weight is the sum of two BF16 parts, which gives 16 bits where TF32 has
11. Eight rows' high parts fill the upper half of A and their low parts the lower one, so one thread
gets both parts of a dot product. The tokens are the columns of B, and so never meet.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import clusters, mma
from cann_ops_tilelang._cuda.panels import PANEL, table
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize
from cann_ops_tilelang._cuda.tiles import own_column, register

from .pairs import BOTH, pack, unpack
from .shape import AMONG_GEMM_WARPS, EARLY_STAGES, STREAMS, THREADS, Shape, kept
from .stages import Stages, Walk, swizzled


@dataclass(frozen=True)
class Weight:
    """A warp's columns."""

    registers: Buffer  # [octets of rows, panels, quarters of the warp's half, high and low]
    # [octets, threads, 4], or None. A step's first MMAs can load these into the registers that
    # then hold their sums.
    parked: Buffer


@T.macro
def load_weight(stages: Stages, walk: Walk, warp: Expr, weight: Buffer) -> Weight:
    """The later stages take it on its way.

    Plain loads would have to queue in the little L1 that the stages leave.
    """
    shape, octets, buffers = stages.shape, stages.shape.form.octets, stages.shape.weight_buffers
    rows, pair_words = min(shape.form.rows, 8), shape.weight_pair_words
    held = T.alloc_local((octets, shape.panels, 4, 2), T.uint32)
    words = T.alloc_local((pair_words,), T.uint32)
    landed = T.alloc_barrier([rows] * octets)
    for octet in tuple(range(buffers)):
        _fetch_octet(stages, walk, warp, weight, octet, landed)
    for octet in tuple(range(octets)):
        T.barrier_wait(landed[octet], 0)
        # The head has only four rows. They are repeated, and the repeats' results are never used.
        row = _weight_row(shape, octet, lane_index() // 4 % rows)
        column = (warp // 2 * shape.slice + warp % 2 * PANEL // 2) // 2 + lane_index() % 4
        first = materialize(row // pair_words + column)
        for panel in T.unroll(shape.panels):
            for quarter in T.unroll(4):
                for i in T.vectorized(pair_words):
                    pair = first + panel * PANEL // 2 + 4 * quarter
                    words[i] = stages.words[pair * pair_words + i]
                even, odd = _weights(words, shape.form.weight_dtype)
                high = pack(even, odd)
                held[octet, panel, quarter, 0] = high
                held[octet, panel, quarter, 1] = pack(even - unpack(high, 0), odd - unpack(high, 1))
        if octet + buffers < octets:
            AMONG_GEMM_WARPS.sync()
            _fetch_octet(stages, walk, warp, weight, octet + buffers, landed)
    parked: Buffer = (
        table((shape.parked_octets, THREADS, 4), T.uint32) if shape.parked_octets else None
    )
    for octet in tuple(range(shape.parked_octets)):
        for i in T.unroll(4):
            parked[octet, T.get_thread_binding(), i] = held[octet, 0, i // 2, i % 2]
    return Weight(held, parked)


@T.macro
def _fetch_octet(
    stages: Stages, walk: Walk, warp: Expr, weight: Buffer, octet: int, landed: Buffer
) -> None:
    shape = stages.shape
    words = shape.slice // 2 * shape.weight_pair_words
    if warp < shape.form.rows and T.shuffle_elect(32):
        T.mbarrier_arrive_expect_tx(landed[octet], 4 * STREAMS * words)
        for i in T.unroll(STREAMS):
            clusters.bulk_load(
                stages.words[_weight_row(shape, octet, warp) + i * words],
                weight[8 * octet + warp, i * shape.channels + walk.first_channel],
                4 * words,
                landed[octet],
            )


def _weight_row(shape: Shape, octet: int, row: Expr) -> Expr:
    place = octet % shape.weight_buffers * 8 + row
    return EARLY_STAGES * shape.stage_words + place * shape.weight_row_words


def _weights(words: Buffer, dtype: str) -> list[Expr]:
    if dtype == "float32":
        return [T.call_extern(T.float32, "__uint_as_float", words[i]) for i in BOTH]
    return [unpack(words[0], which, dtype) for which in BOTH]


@dataclass(frozen=True)
class Places:
    """This thread's first words: in a stage for `ldmatrix`, and in its warp's partial results."""

    tile: Expr
    dots: Expr


@T.macro
def find_places(stages: Stages, warp: Expr) -> Places:
    shape, lane = stages.shape, lane_index()
    tile = stages.panel(0, warp // 2) + 4 * swizzled(lane % 8, 4 * (warp % 2) + lane // 8)
    dots = warp * shape.warp_partials + own_column(0) * shape.partial_words + lane // 4
    return Places(kept(tile), kept(dots))


@T.macro
def project(
    stages: Stages, stage: Expr, warp: Expr, weight: Weight, places: Places, partials: Buffer
) -> None:
    """Fills the warp's `partials` with each token's dots, and then with each token's squares."""
    shape, lane = stages.shape, lane_index()
    octets, groups = shape.form.octets, shape.tokens // 8
    dots = T.alloc_local((groups * octets * 4,), T.float32)
    gram = T.alloc_local((groups * 4,), T.float32)
    a, b = (T.alloc_local((4,), T.uint32) for _ in range(2))
    held = weight.registers
    for octet in tuple(range(shape.parked_octets)):
        for i in T.vectorized(4):
            held[octet, 0, i // 2, i % 2] = weight.parked[octet, T.get_thread_binding(), i]
    mma.clear(dots)
    mma.clear(gram)
    first = materialize(stages.panel(stage, 0) + places.tile)
    for panel in T.unroll(shape.panels):
        for group in T.unroll(groups):
            source = first + panel * shape.panel_words + group * 8 * PANEL // 2
            T.ptx_ldmatrix(
                T.bool(False),
                4,
                T.access_ptr(stages.words[source], "r", 4),
                T.access_ptr(b[0], "w", 4),
            )
            for step in T.unroll(2):
                # The squares are the diagonal of B^T B, which takes fewer instructions than FMAs.
                # The lower half of that A is never set, and its results are never read.
                for i in T.unroll(2):
                    a[2 * i] = b[2 * step + i]
                for octet in T.unroll(octets):
                    a_at = 8 * (octet * shape.panels + panel) + 4 * step
                    mma.mma_sync(held, a_at, b, 2 * step, dots, 4 * (group * octets + octet))
                mma.mma_sync(a, 0, b, 2 * step, gram, 4 * group)
    for group in T.unroll(groups):
        for octet in T.unroll(octets):
            for i in T.unroll(2):
                high, low = (register(half, group * octets + octet, i) for half in BOTH)
                place = (8 * group + i) * shape.partial_words + 8 * octet
                partials[places.dots + place] = dots[high] + dots[low]
        if lane % 4 == lane // 8:
            place = (
                warp * shape.warp_partials
                + shape.tokens * shape.partial_words
                + 8 * group
                + lane // 4
            )
            partials[place] = T.Select(lane & 4 == 0, gram[4 * group], gram[4 * group + 1])
