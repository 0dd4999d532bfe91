"""The backward pass: a CTA has one query, and a group of its heads.

For each tile of keys, its two teams of four warps find the scores' gradients (`slopes.py`). Then
each takes half of the columns of the query's gradient, which stays in registers, and of the keys'
(`key_gradient.py`).
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, mma, panels, softmax
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM, ROPE_DIM
from cann_ops_tilelang.attention.mla.cuda import key_gradient, keys, plan, rows, slopes
from cann_ops_tilelang.attention.mla.cuda.keys import Cache, Share
from cann_ops_tilelang.attention.mla.cuda.lists import Slot
from cann_ops_tilelang.attention.mla.cuda.slopes import TEAM, THREADS, Shared, Work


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
        page_factor: T.int64,
        page_shift: T.int32,
        out: T.Tensor((tokens, heads, LATENT_DIM), T.bfloat16),
        grad_out: keys.heads_parameter("grad_out", tokens, heads, LATENT_DIM),
        grad_lse: T.Tensor((tokens, heads), T.float32),
        has_grad_lse: T.int32,
        sinks: rows.sinks_parameter(),
        has_sinks: T.int32,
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
        groups, prelude = T.ceildiv(heads, group), l2.PRELUDE + panels.PRELUDE
        with T.Kernel(groups, count, threads=THREADS, prelude=prelude) as (block, own):
            softmax.fast_exponentials()
            team, query = join_team(TEAM, 2), materialize(first + own)
            cache = Cache(latent, rope, dim, (page_factor, page_shift))
            work = Work(shape, team, cache, query, block * group, scale)
            shared = slopes.allocate(work)
            for source, tile in ((q, shared.q), (grad_out, shared.grad_out)):
                keys.fetch_heads(source, query, work.first_head, tile, group, THREADS, Share())
            reader = _start_reader(work, ordered, own, materialize(lengths[own]))
            ends = rows.Rows(statistics, sinks, has_sinks, scale)
            slopes.read_heads(work, shared, ends, grad_lse, has_grad_lse)
            slopes.find_deltas(work, shared, out, deltas, own)
            _walk(work, shared, reader, statistics, grad_q, grad_keys, wants_keys)

    return mla_gradients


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
def _start_reader(work: Work, ordered: Buffer, own: Expr, length: Expr) -> _Reader:
    own_rows = keys.rows_of_thread(work.shape.keys, TEAM)
    reader = _Reader(ordered, own, length, own_rows, T.alloc_local((len(own_rows),), T.int32))
    for i, row in enumerate(own_rows):
        reader.slots[i] = reader.slot(row)
    return reader


@T.macro
def _fetch_keys(work: Work, shared: Shared, reader: _Reader, step: Expr) -> None:
    stage = step % work.shape.stages
    if step * work.shape.keys < reader.length:
        slots = [materialize(reader.slots[i]) for i in range(len(reader.rows))]
        for i, row in enumerate(reader.rows):
            reader.slots[i] = reader.slot((step + 1) * work.shape.keys + row)
            panels.store_shared_unfenced(shared.slots, (stage, row), slots[i])
        listed = [Slot(slot, slot >= 0) for slot in slots]
        keys.fetch(work.cache, listed, shared.stage(stage, work.cache.dim), reader.rows, Share())


@T.macro
def _walk(
    work: Work,
    shared: Shared,
    reader: _Reader,
    statistics: Buffer,
    grad_q: Buffer,
    grad_keys: Buffer,
    wants_keys: Expr,
) -> None:
    shape, cores, dim, fetches = work.shape, work.cores, work.cache.dim, work.team.index == 1
    latent = T.alloc_local((work.columns(LATENT_DIM)[1] // 2,), T.float32)
    rope = T.alloc_local((work.columns(ROPE_DIM)[1] // 2,), T.float32)
    mma.clear(latent)
    mma.clear(rope)
    softmaxes = [slopes.read_softmax(work, statistics, half) for half in HALVES]
    factors = key_gradient.Factors(
        cores, shared.q, shared.grad_out, shared.slopes, shared.probabilities
    )
    if shape.stages == 2 and fetches:
        _fetch_keys(work, shared, reader, 0)
    step = T.alloc_var(T.int32)
    step = 0
    while step * shape.keys < reader.length:
        if shape.stages == 1:
            T.sync_threads()
            if fetches:
                _fetch_keys(work, shared, reader, step)
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        cores.fence()
        T.sync_threads()
        stage = step % shape.stages
        if fetches:
            # Meanwhile the scores have the tensor cores to themselves.
            if shape.stages == 2:
                _fetch_keys(work, shared, reader, step + 1)
            slopes.find_slopes(work, shared, stage)
        else:
            slopes.find_probabilities(work, shared, stage, softmaxes)
        cores.fence()
        T.sync_threads()
        tile, own_slopes = shared.stage(stage, dim), shared.slopes.from_row(work.head)
        cores.gemm(own_slopes, work.latent_part(tile).transpose(), latent, shape.keys, add=True)
        if dim > LATENT_DIM:
            cores.gemm(own_slopes, work.rope_part(tile).transpose(), rope, shape.keys, add=True)
        slots = [materialize(shared.slots[stage, row]) for row in reader.rows]
        cores.wait(latent, rope)
        if wants_keys != 0:
            key_gradient.add(factors, work.team, tile, slots, grad_keys)
        step += 1

    T.sync_threads()
    staged, head = shared.q.from_row(work.head), work.first_head + work.head
    corner = work.query, head, work.columns(LATENT_DIM)[0]
    mma.store_global(cores, latent, work.latent_part(staged), grad_q, corner)
    if dim > LATENT_DIM:
        corner = work.query, head, LATENT_DIM + work.columns(ROPE_DIM)[0]
        mma.store_global(cores, rope, work.rope_part(staged), grad_q, corner)
