"""The backward pass: a CTA has one query, and a group of its heads.

For each tile of keys, one team of four warps computes the probabilities again, and the other their
gradients. Together those give the scores' gradients, the *slopes*. Then each team takes half of the
columns of the query's gradient, which stays in registers, and of the keys' (`key_gradient.py`).
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR, l2, softmax, tiles
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier, Team, join_team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, pinned, sum_over_lanes
from cann_ops_tilelang._cuda.tiles import HALVES
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM, ROPE_DIM
from cann_ops_tilelang.attention.mla.cuda import key_gradient, keys, panels, plan, rows
from cann_ops_tilelang.attention.mla.cuda.keys import ROPE_PANEL, Cache, Share
from cann_ops_tilelang.attention.mla.cuda.panels import PANEL, ROW_LANES, WARP_ROWS, Cores, Tile, register
from cann_ops_tilelang.attention.mla.cuda.plan import Shape

_TEAM, _THREADS = 128, 256
_HANDED_OVER = NamedBarrier(FIRST_FREE_BARRIER + 2, _THREADS)


def gradients_program(group: int, dim: int, arch: str) -> Program:
    shape = plan.backward_shape(group, arch)
    tokens, chunk, slots = T.dynamic("tokens, chunk, slots", T.int64)
    heads, picks = T.dynamic("heads, picks")
    latent_type, rope_type = keys.cache_parameters(quantized=False)

    @T.prim_func
    def mla_gradients(
        q: keys.heads_parameter("q", tokens, heads, dim),
        latent: latent_type(),
        rope: rope_type(),
        out: T.Tensor((tokens, heads, LATENT_DIM), T.bfloat16),
        grad_out: keys.heads_parameter("grad_out", tokens, heads, LATENT_DIM),
        grad_q: T.Tensor((tokens, heads, dim), T.bfloat16),
        grad_keys: T.Tensor((slots, dim), T.float32),
        wants_keys: T.int32,
        ordered: T.Tensor((chunk, picks), T.int32),
        lengths: T.Tensor((chunk,), T.int32),
        statistics: rows.statistics_parameter(tokens, heads),
        deltas: T.Tensor((chunk, heads), T.float32),
        scale: T.float32,
        first: T.int32,
        count: T.int32,
    ) -> None:
        groups, prelude = T.ceildiv(heads, group), l2.PRELUDE + key_gradient.PRELUDE
        with T.Kernel(groups, count, threads=_THREADS, prelude=prelude) as (block, own):
            softmax.fast_exponentials()
            team, query = join_team(_TEAM, 2), pinned(first + own)
            work = _Work(shape, team, Cache(latent, rope, dim), query, block * group, scale)
            shared = _allocate(work)
            for source, tile in ((q, shared.q), (grad_out, shared.grad_out)):
                keys.fetch_heads(source, query, work.first_head, tile, group, _THREADS, Share())
            reader = _start_reader(work, ordered, own, pinned(lengths[own]))
            _find_deltas(work, shared, out, deltas, own)
            _walk(work, shared, reader, statistics, grad_q, grad_keys, wants_keys)

    return mla_gradients


@dataclass(frozen=True)
class _Work:
    """A warp has 16 heads. Those of a team with the same heads divide keys or columns in `parts`."""

    shape: Shape
    team: Team
    cache: Cache
    query: Expr
    first_head: Expr
    scale: Expr

    @property
    def cores(self) -> Cores:
        return Cores(self.shape.uses_wgmma)

    @property
    def head(self) -> Expr:
        return self.team.thread // 32 % self.shape.head_blocks * WARP_ROWS

    @property
    def parts(self) -> int:
        return _TEAM // 32 // self.shape.head_blocks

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
class _Shared:
    q: Tile
    grad_out: Tile
    keys: Tile
    slopes: Tile
    probabilities: Tile
    handed: Buffer  # the probabilities in FP32, thread by thread
    deltas: Buffer
    slots: Buffer

    def stage(self, number: Expr, dim: int) -> Tile:
        return self.keys.panel(number * (dim // PANEL))


@T.macro
def _allocate(work: _Work) -> _Shared:
    shape, dim = work.shape, work.cache.dim
    q, grad_out = panels.allocate(shape.heads, dim), panels.allocate(shape.heads, LATENT_DIM)
    staged = panels.allocate(shape.keys, shape.stages * dim)
    weights = panels.allocate(shape.heads, 2 * shape.keys)
    handed = panels.table((work.keys // 8, _TEAM, 4), T.float32)
    deltas = panels.table((shape.heads,), T.float32)
    slots = panels.table((shape.stages, shape.keys), T.int32)
    return _Shared(q, grad_out, staged, weights, weights.within(shape.keys), handed, deltas, slots)


@T.macro
def _find_deltas(work: _Work, shared: _Shared, out: Buffer, deltas: Buffer, own: Expr) -> None:
    """A head's delta is `out . grad_out`: the mean of its probabilities' gradients."""
    values = T.alloc_local((ROPE_PANEL, VECTOR), T.bfloat16)
    grads = T.alloc_local((VECTOR,), T.bfloat16)
    for row in keys.rows_of_thread(work.shape.heads, _THREADS):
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


@dataclass(frozen=True)
class _Reader:
    """The second team fetches the keys."""

    ordered: Buffer
    own: Expr
    length: Expr
    rows: tuple[Expr, ...]
    slots: Buffer  # of the next step

    def slot(self, position: Expr) -> Expr:
        return T.if_then_else(position < self.length, self.ordered[self.own, position], -1)


@T.macro
def _start_reader(work: _Work, ordered: Buffer, own: Expr, length: Expr) -> _Reader:
    own_rows = keys.rows_of_thread(work.shape.keys, _TEAM)
    reader = _Reader(ordered, own, length, own_rows, T.alloc_local((len(own_rows),), T.int32))
    for i, row in enumerate(own_rows):
        reader.slots[i] = reader.slot(row)
    return reader


@T.macro
def _fetch_keys(work: _Work, shared: _Shared, reader: _Reader, step: Expr) -> None:
    stage = step % work.shape.stages
    if step * work.shape.keys < reader.length:
        for i, row in enumerate(reader.rows):
            slot = pinned(reader.slots[i])
            reader.slots[i] = reader.slot((step + 1) * work.shape.keys + row)
            shared.slots[stage, row] = slot
            keys.fetch(work.cache, slot, shared.stage(stage, work.cache.dim), row, Share())


@T.macro
def _walk(
    work: _Work,
    shared: _Shared,
    reader: _Reader,
    statistics: Buffer,
    grad_q: Buffer,
    grad_keys: Buffer,
    wants_keys: Expr,
) -> None:
    shape, cores, dim, fetches = work.shape, work.cores, work.cache.dim, work.team.index == 1
    latent = T.alloc_local((work.columns(LATENT_DIM)[1] // 2,), T.float32)
    rope = T.alloc_local((work.columns(ROPE_DIM)[1] // 2,), T.float32)
    panels.clear(latent)
    panels.clear(rope)
    softmaxes = [_read_softmax(work, statistics, half) for half in HALVES]
    factors = key_gradient.Factors(cores, shared.q, shared.grad_out, shared.slopes, shared.probabilities)
    if shape.stages == 2 and fetches:
        _fetch_keys(work, shared, reader, 0)
    step = T.alloc_var(T.int32)
    step = 0
    while step * shape.keys < reader.length:
        #S0
        if shape.stages == 1:
            T.sync_threads()
            if fetches:
                _fetch_keys(work, shared, reader, step)
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        cores.publish()
        T.sync_threads()
        #S1
        stage = step % shape.stages
        if fetches:
            # Meanwhile the scores have the tensor cores to themselves.
            if shape.stages == 2:
                _fetch_keys(work, shared, reader, step + 1)
            _find_slopes(work, shared, stage)
        else:
            _find_probabilities(work, shared, stage, softmaxes)
            #S3
        cores.publish()
        T.sync_threads()
        #S4
        tile, slopes = shared.stage(stage, dim), shared.slopes.from_row(work.head)
        cores.multiply(slopes, work.latent_part(tile).transpose(), latent, shape.keys, add=True)
        if dim > LATENT_DIM:
            cores.multiply(slopes, work.rope_part(tile).transpose(), rope, shape.keys, add=True)
        slots = [pinned(shared.slots[stage, row]) for row in reader.rows]
        cores.finish(latent, rope)
        #S5
        if wants_keys != 0:
            key_gradient.add(factors, work.team, tile, slots, grad_keys)
        #S6
        step += 1

    T.sync_threads()
    staged, head = shared.q.from_row(work.head), work.first_head + work.head
    corner = work.query, head, work.columns(LATENT_DIM)[0]
    panels.store(latent, work.latent_part(staged), grad_q, corner)
    if dim > LATENT_DIM:
        corner = work.query, head, LATENT_DIM + work.columns(ROPE_DIM)[0]
        panels.store(rope, work.rope_part(staged), grad_q, corner)


def _read_softmax(work: _Work, statistics: Buffer, half: int) -> tuple[Expr, ...]:
    head = T.min(work.first_head + work.head + panels.own_row(half), statistics.shape[2] - 1)
    return tuple(pinned(statistics[i, work.query, head]) for i in (rows.ORIGIN, rows.LOG_TOTAL))


@T.macro
def _dots(work: _Work, shared: _Shared, heads: Tile, stage: Expr, depth: int) -> Buffer:
    dots = T.alloc_local((work.keys // 2,), T.float32)
    own_keys = shared.stage(stage, work.cache.dim).from_row(work.part * work.keys)
    work.cores.multiply(heads.from_row(work.head), own_keys, dots, depth)
    work.cores.finish(dots)
    return dots


@T.macro
def _find_probabilities(
    work: _Work, shared: _Shared, stage: Expr, softmaxes: list[tuple[Expr, ...]]
) -> None:
    values = _dots(work, shared, shared.q, stage, work.cache.dim)
    #S2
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
    work.cores.write(work.own_weights(shared.probabilities), values)


@T.macro
def _find_slopes(work: _Work, shared: _Shared, stage: Expr) -> None:
    deltas = [pinned(shared.deltas[work.head + panels.own_row(half)]) for half in HALVES]
    values = _dots(work, shared, shared.grad_out, stage, LATENT_DIM)
    probabilities = T.alloc_local((4,), T.float32)
    _HANDED_OVER.sync()
    for octet in T.unroll(work.keys // 8):
        for i in T.vectorized(4):
            probabilities[i] = shared.handed[octet, work.team.thread, i]
        for half in HALVES:
            for i in T.unroll(2):
                own, probability = register(half, octet, i), probabilities[register(half, 0, i)]
                values[own] = (values[own] - deltas[half]) * work.scale * probability
    work.cores.write(work.own_weights(shared.slopes), values)
