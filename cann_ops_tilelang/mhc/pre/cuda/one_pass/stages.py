"""The ring of stages in shared memory, and the walk of tiles through it.

A stage has a *slot* for each token of a tile. It holds the CTA's slice of the four streams, and of
`x` if there is one, as [rows, panels, slots, 64 channels] in the 128-byte swizzle. So one TMA copy
moves all streams, and it reads zeros for tokens past the end. The gates that came with the call lie
behind the last stage. A word holds two channels.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import clusters
from cann_ops_tilelang._cuda.panels import PANEL
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize

from ..plan import CLUSTER
from .shape import GATE_WORDS, STREAMS, Shape

# For each gate: the words of a token's gates before it, and its own.
POST, COMB, PRE = (0, STREAMS), (STREAMS, STREAMS**2), (STREAMS + STREAMS**2, STREAMS)

# The warps that copy the streams, and all else.
STREAMS_WARP, OTHERS_WARP = 1, 2

# From cuda.h.
_BFLOAT16, _SWIZZLE_128_BYTES, _L2_PROMOTION_128_BYTES = 9, 3, 2


@dataclass(frozen=True)
class Walk:
    """A cluster's tiles. All clusters take turns, so that memory is read nearly in order."""

    shape: Shape
    tokens: Expr
    clusters: Expr
    cluster: Expr
    rank: Expr  # of this CTA in its cluster
    steps: Expr

    @property
    def first_channel(self) -> Expr:
        return self.rank * self.shape.slice

    @property
    def owns_tokens(self) -> Expr:
        """A CTA makes the gates of the slot of its rank."""
        return self.rank < self.shape.tokens

    def token(self, step: Expr, slot: Expr) -> Expr:
        return (self.cluster + step * self.clusters) * self.shape.tokens + slot

    def corner(self, step: Expr) -> tuple[Expr, ...]:
        """Of this CTA's part of a tile, in a tensor map's axes."""
        return 0, self.token(step, 0), self.rank * self.shape.panels, 0


@T.macro
def start_walk(shape: Shape, tokens: Expr, clusters: Expr, cta: Expr) -> Walk:
    tiles_left = T.ceildiv(tokens, shape.tokens) - cta // CLUSTER
    steps = materialize(T.truncdiv(tiles_left + clusters - 1, clusters))
    return Walk(shape, tokens, clusters, cta // CLUSTER, cta % CLUSTER, steps)


@dataclass(frozen=True)
class Sources:
    """The tensors that fill a stage. All but the first may be None."""

    residual: Buffer
    x: Buffer
    post: Buffer
    comb: Buffer
    pre: Buffer

    @property
    def gates(self) -> tuple[tuple[Buffer, tuple[int, int]], ...]:
        every = (self.post, POST), (self.comb, COMB), (self.pre, PRE)
        return tuple(each for each in every if each[0] is not None)


@dataclass(frozen=True)
class Stages:
    shape: Shape
    words: Buffer
    full: Buffer  # an mbarrier for each stage

    def of(self, step: Expr) -> Expr:
        return T.truncmod(step, self.shape.stages)

    def panel(self, stage: Expr, row: Expr, number: Expr = 0) -> Expr:
        """Its first word."""
        shape = self.shape
        return stage * shape.stage_words + (row * shape.panels + number) * shape.panel_words

    def gate(self, stage: Expr, slot: Expr, gate: tuple[int, int]) -> Expr:
        (before, size), shape = gate, self.shape
        return shape.gates_start + (stage * GATE_WORDS + before) * shape.tokens + slot * size

    def wait(self, step: Expr) -> Expr:
        return T.barrier_wait(self.full[self.of(step)], T.truncdiv(step, self.shape.stages) & 1)


def swizzled(slot: Expr, vector: Expr) -> Expr:
    """Where one of a slot's eight vectors of 16 bytes lies in a panel, in such vectors."""
    return 8 * slot + (vector ^ (slot & 7))


@T.macro
def allocate(shape: Shape) -> Stages:
    ring = T.alloc_shared((shape.ring_words,), T.uint32)
    full = T.alloc_barrier([1 + shape.has_gates] * shape.stages)
    return Stages(shape, ring, full)


@T.macro
def fetch(stages: Stages, walk: Walk, step: Expr, warp: Expr, sources: Sources) -> None:
    """One lane of each of the two copying warps starts its part."""
    shape, stage = stages.shape, stages.of(step)
    row_bytes = 2 * shape.tokens * shape.slice
    if not shape.has_gates or warp == STREAMS_WARP:
        T.mbarrier_arrive_expect_tx(stages.full[stage], STREAMS * row_bytes)
        _load(stages, stage, 0, sources.residual, walk.corner(step))
    else:
        first = materialize(walk.token(step, 0))
        count = materialize(T.min(walk.tokens - first, shape.tokens))
        gate_bytes = 4 * count * sum(size for _, (_, size) in sources.gates)
        x_bytes = 0 if sources.x is None else row_bytes
        T.mbarrier_arrive_expect_tx(stages.full[stage], x_bytes + gate_bytes)
        if sources.x is not None:
            _load(stages, stage, STREAMS, sources.x, walk.corner(step))
        for tensor, gate in sources.gates:
            clusters.bulk_load(
                stages.words[stages.gate(stage, 0, gate)],
                tensor[(T.cast(first, T.int64),) + (0,) * (len(tensor.shape) - 1)],
                4 * gate[1] * count,
                stages.full[stage],
            )


def is_copying_lane(shape: Shape, warp: Expr) -> Expr:
    last = OTHERS_WARP if shape.has_gates else STREAMS_WARP
    return T.And(T.And(warp >= STREAMS_WARP, warp <= last), T.shuffle_elect(32))


@T.macro
def store_streams(stages: Stages, walk: Walk, step: Expr, streams: Buffer) -> None:
    source = T.access_ptr(stages.words[stages.panel(stages.of(step), 0)], "r", 1)
    T.call_extern(
        "handle", "tl::tma_store", _tensor_map(stages.shape, streams), source, *walk.corner(step)
    )
    T.tma_store_arrive()


def _load(stages: Stages, stage: Expr, row: int, source: Buffer, corner: tuple[Expr, ...]) -> Expr:
    target = T.access_ptr(stages.words[stages.panel(stage, row)], "w", 1)
    copy = _tensor_map(stages.shape, source), stages.full[stage], target
    return T.call_extern("handle", "tl::tma_load", *copy, *corner)


def _tensor_map(shape: Shape, tensor: Buffer) -> Expr:
    """Its axes are a stage's, innermost first.

    The copies call TileLang's templates directly. Before each that it knows to be one, it would put
    a fence, which waits for all the warp's earlier stores.
    """
    rows = STREAMS if len(tensor.shape) == 3 else 1
    sizes = PANEL, tensor.shape[0], shape.channels // PANEL, rows
    strides = [2 * each for each in (1, rows * shape.channels, PANEL, shape.channels)]
    box, steps = (PANEL, shape.tokens, shape.panels, rows), (1, 1, 1, 1)
    modes = 0, _SWIZZLE_128_BYTES, _L2_PROMOTION_128_BYTES, 0
    return T.create_tma_descriptor(
        _BFLOAT16, 4, tensor.data, *sizes, *strides, *box, *steps, *modes
    )
