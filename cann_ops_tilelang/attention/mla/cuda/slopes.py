"""The gradients of a tile's scores, the *slopes*.

    slope = scale * probability * (share * (grad_out . value - delta) + grad_lse)

The probability is among the keys alone, as `lse` is, and a sink leaves them `share` of the output.
One team of four warps computes the probabilities again, and hands them to the other.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR, mma, panels, softmax, tiles
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier, Team
from cann_ops_tilelang._cuda.mma import WARP_ROWS, TensorCores
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, sum_over_lanes
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM, ROPE_DIM
from cann_ops_tilelang.attention.mla.cuda import keys, rows
from cann_ops_tilelang.attention.mla.cuda.keys import ROPE_PANEL, Cache
from cann_ops_tilelang.attention.mla.cuda.plan import Shape

TEAM, THREADS = 128, 256
_HANDED_OVER = NamedBarrier(FIRST_FREE_BARRIER + 2, THREADS)


@dataclass(frozen=True)
class Work:
    """A warp has 16 heads. A team's warps with the same heads are `parts` of keys or columns."""

    shape: Shape
    team: Team
    cache: Cache
    query: Expr
    first_head: Expr
    scale: Expr

    @property
    def cores(self) -> TensorCores:
        return TensorCores(self.shape.uses_wgmma)

    @property
    def head(self) -> Expr:
        return self.team.thread // 32 % self.shape.head_blocks * WARP_ROWS

    @property
    def parts(self) -> int:
        return TEAM // 32 // self.shape.head_blocks

    @property
    def part(self) -> Expr:
        return self.team.thread // 32 // self.shape.head_blocks

    @property
    def keys(self) -> int:
        return self.shape.keys // self.parts

    def own_weights(self, weights: Tile) -> Tile:
        return weights.from_row(self.head).within(self.part * self.keys)

    def columns(self, of: int) -> tuple[Expr, int]:
        """The first of the warp's, and their number."""
        count = of // (self.team.count * self.parts)
        return (self.team.index * self.parts + self.part) * count, count

    def latent_part(self, tile: Tile) -> Tile:
        return tile.panel(self.columns(LATENT_DIM // PANEL)[0])

    def rope_part(self, tile: Tile) -> Tile:
        return tile.panel(ROPE_PANEL).within(self.columns(ROPE_DIM)[0])


@dataclass(frozen=True)
class Shared:
    q: Tile
    grad_out: Tile
    keys: Tile
    slopes: Tile
    probabilities: Tile
    handed: Buffer  # the probabilities in FP32, thread by thread
    deltas: Buffer
    shares: Buffer
    grad_lse: Buffer  # times the scale
    slots: Buffer

    def stage(self, number: Expr, dim: int) -> Tile:
        return self.keys.panel(number * (dim // PANEL))


@T.macro
def allocate(work: Work) -> Shared:
    shape, dim = work.shape, work.cache.dim
    q, grad_out = panels.allocate(shape.heads, dim), panels.allocate(shape.heads, LATENT_DIM)
    staged = panels.allocate(shape.keys, shape.stages * dim)
    weights = panels.allocate(shape.heads, 2 * shape.keys)
    handed = panels.table((work.keys // 8, TEAM, 4), T.float32)
    deltas, shares, grad_lse = (panels.table((shape.heads,), T.float32) for _ in range(3))
    slots = panels.table((shape.stages, shape.keys), T.int32)
    second = weights.within(shape.keys)
    return Shared(q, grad_out, staged, weights, second, handed, deltas, shares, grad_lse, slots)


@T.macro
def read_heads(
    work: Work, shared: Shared, ends: rows.Rows, grad_lse: Buffer, has_grad_lse: Expr
) -> None:
    row, heads = T.get_thread_binding(), ends.statistics.shape[2]
    head = materialize(work.first_head + row)
    if row < work.shape.heads:
        shared.shares[row] = 1
        shared.grad_lse[row] = 0
        if head < heads and ends.has_sinks != 0:
            lead = rows.sink_lead(ends.sinks[head], ends.statistics, work.query, head, ends.scale)
            shared.shares[row] = rows.share(lead)
        # A query without keys takes no step, so its gradient may be NaN.
        if head < heads and has_grad_lse != 0:
            shared.grad_lse[row] = grad_lse[work.query, head] * work.scale


@T.macro
def find_deltas(work: Work, shared: Shared, out: Buffer, deltas: Buffer, own: Expr) -> None:
    """A head's delta is `out . grad_out`: the mean of its probabilities' gradients."""
    values = T.alloc_local((ROPE_PANEL, VECTOR), T.bfloat16)
    grads = T.alloc_local((VECTOR,), T.bfloat16)
    for row in keys.rows_of_thread(work.shape.heads, THREADS):
        if row < work.shape.heads:
            head, delta = work.first_head + row, T.alloc_var(T.float32)
            for panel in T.unroll(ROPE_PANEL):
                for i in T.vectorized(VECTOR):
                    column = panel * PANEL + keys.row_lane() * VECTOR + i
                    values[panel, i] = out[work.query, T.min(head, out.shape[1] - 1), column]
            # Each thread reads back what it has fetched itself.
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            delta = 0
            for panel in T.unroll(ROPE_PANEL):
                place = shared.grad_out.panel(panel).vector(row, keys.row_lane())
                for i in T.vectorized(VECTOR):
                    grads[i] = shared.grad_out.vectors[place, i]
                for i in T.unroll(VECTOR):
                    delta += T.cast(values[panel, i], T.float32) * T.cast(grads[i], T.float32)
            sum_over_lanes(delta, ROW_LANES)
            if keys.row_lane() == 0:
                shared.deltas[row] = T.Select(head < out.shape[1], delta, 0.0)
                if head < out.shape[1]:
                    deltas[own, head] = delta


def _of_own_heads(work: Work, table: Buffer) -> list[Expr]:
    return [materialize(table[work.head + mma.own_row(half)]) for half in HALVES]


def read_softmax(work: Work, statistics: Buffer, half: int) -> tuple[Expr, ...]:
    head = T.min(work.first_head + work.head + mma.own_row(half), statistics.shape[2] - 1)
    return tuple(
        materialize(statistics[i, work.query, head]) for i in (rows.ORIGIN, rows.LOG_TOTAL)
    )


@T.macro
def _dots(work: Work, shared: Shared, heads: Tile, stage: Expr, depth: int) -> Buffer:
    dots = T.alloc_local((work.keys // 2,), T.float32)
    own_keys = shared.stage(stage, work.cache.dim).from_row(work.part * work.keys)
    work.cores.gemm(heads.from_row(work.head), own_keys, dots, depth)
    work.cores.wait(dots)
    return dots


@T.macro
def find_probabilities(
    work: Work, shared: Shared, stage: Expr, softmaxes: list[tuple[Expr, ...]]
) -> None:
    values = _dots(work, shared, shared.q, stage, work.cache.dim)
    for octet in T.unroll(work.keys // 8):
        for i in T.unroll(2):
            exists = shared.slots[stage, work.part * work.keys + tiles.own_column(octet, i)] >= 0
            for half, (origin, log_total) in enumerate(softmaxes):
                own = register(half, octet, i)
                exponent = T.min((values[own] - origin) * (work.scale * LOG2_E) - log_total, 0.0)
                values[own] = T.exp2(T.Select(exists, exponent, -softmax.INFINITY))
        for i in T.vectorized(4):
            shared.handed[octet, work.team.thread, i] = values[octet * 4 + i]
    _HANDED_OVER.arrive()
    for half, share in enumerate(_of_own_heads(work, shared.shares)):
        for octet in T.unroll(work.keys // 8):
            for i in T.unroll(2):
                values[register(half, octet, i)] *= share
    work.cores.store_shared(work.own_weights(shared.probabilities), values)


@T.macro
def find_slopes(work: Work, shared: Shared, stage: Expr) -> None:
    values = _dots(work, shared, shared.grad_out, stage, LATENT_DIM)
    deltas, grad_lse = _of_own_heads(work, shared.deltas), _of_own_heads(work, shared.grad_lse)
    factors = [materialize(share * work.scale) for share in _of_own_heads(work, shared.shares)]
    probabilities = T.alloc_local((4,), T.float32)
    _HANDED_OVER.sync()
    for octet in T.unroll(work.keys // 8):
        for i in T.vectorized(4):
            probabilities[i] = shared.handed[octet, work.team.thread, i]
        for half in HALVES:
            for i in T.unroll(2):
                own, probability = register(half, octet, i), probabilities[register(half, 0, i)]
                slope = T.fma(values[own] - deltas[half], factors[half], grad_lse[half])
                values[own] = slope * probability
    work.cores.store_shared(work.own_weights(shared.slopes), values)
