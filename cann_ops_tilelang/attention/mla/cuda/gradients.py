"""The backward pass. A CTA has one query and a group of its heads, and walks the query's list.

    P = softmax(scale * Q K^T)        dS = scale * P * (dO V^T - delta)
    dQ = dS K                         dK += dS^T Q + P^T dO

`delta` is `O . dO`. V is K's first 512 columns, so its gradient `P^T dO` is added to those of dK.
`grad_scores.py` has the terms that a sink and the log-sum-exp's gradient add.

Two teams of four warps work on each tile of keys:

            team 0                           team 1
    ----------------- __syncthreads: the tile has arrived -----------------
    S = Q K^T                        start to fetch the next tile
    P, from the statistics ---.      dO V^T                                 `grad_scores.py`
                              '----> dS
    P to shared memory               dS to shared memory
    ---------------------------- __syncthreads ----------------------------
    dQ += dS K, first half           dQ += dS K, second half                in registers
    dK by atomics, first half        dK by atomics, second half             `key_gradient.py`

The halves are those of the columns. Where shared memory holds only one stage, a tile is fetched at
the start of its own step.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, mma, panels, softmax
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cuda import grad_scores, key_gradient, keys, plan, row_stats
from cann_ops_tilelang.attention.mla.cuda.backward_cta import (
    TEAM_THREADS,
    THREADS,
    Shared,
    Work,
    allocate_shared,
)
from cann_ops_tilelang.attention.mla.cuda.keys import ALL_PANELS, Cache, Heads
from cann_ops_tilelang.attention.mla.cuda.lists import Slot
from cann_ops_tilelang.attention.mla.formats import BF16, LATENT_DIM, ROPE_DIM


def gradients_program(group_heads: int, dim: int, arch: str) -> Program:
    """A launch takes a chunk of the queries. `ordered` and `lengths` come from `order.py`."""
    shape = plan.backward_shape(group_heads, arch)
    tokens, chunk, slots = T.dynamic("tokens, chunk, slots", T.int64)
    heads, entries, grad_q_width, grad_q_rope_width = T.dynamic(
        "heads, entries, grad_q_width, grad_q_rope_width"
    )
    latent_type, rope_type = keys.cache_parameters(BF16)
    prelude = l2.PRELUDE + panels.PRELUDE

    @T.prim_func
    def mla_gradients(
        q: keys.heads_parameter("q", tokens, heads),
        q_rope: keys.heads_parameter("q_rope", tokens, heads),
        latent: latent_type(),
        rope: rope_type(),
        page_factor: T.int64,
        page_shift: T.int32,
        out: T.Tensor((tokens, heads, LATENT_DIM), T.bfloat16),
        grad_out: keys.heads_parameter("grad_out", tokens, heads, LATENT_DIM),
        grad_lse: T.Tensor((tokens, heads), T.float32),
        has_grad_lse: T.int32,
        sinks: row_stats.sinks_parameter(),
        has_sinks: T.int32,
        grad_q: T.Tensor((tokens, heads, grad_q_width), T.bfloat16),
        grad_q_rope: T.Tensor((tokens, heads, grad_q_rope_width), T.bfloat16),
        grad_keys: T.Tensor((slots, dim), T.float32),
        key_gradients: T.int32,
        ordered: T.Tensor((chunk, entries), T.int32),
        lengths: T.Tensor((chunk,), T.int32),
        statistics: row_stats.statistics_parameter(tokens, heads),
        deltas: T.Tensor((chunk, heads), T.float32),
        scale: T.float32,
        first_query: T.int32,
        query_count: T.int32,
    ) -> None:
        groups = T.ceildiv(heads, group_heads)
        with T.Kernel(groups, query_count, threads=THREADS, prelude=prelude) as (group, in_chunk):
            softmax.fast_exponentials()
            team, query = join_team(TEAM_THREADS, 2), materialize(first_query + in_chunk)
            cache = Cache(BF16, latent, rope, dim, page_factor, page_shift)
            work = Work(shape, team, cache, query, group * group_heads, scale)
            shared = allocate_shared(work)
            for source, tile in (
                (Heads(q, q_rope, dim), shared.q),
                (Heads(grad_out, None, LATENT_DIM), shared.grad_out),
            ):
                keys.fetch_heads(
                    source, query, work.first_head, tile, group_heads, THREADS, ALL_PANELS
                )
            key_list = _open_list(work, ordered, in_chunk, materialize(lengths[in_chunk]))
            params = row_stats.SoftmaxParams(statistics, sinks, has_sinks, scale)
            grad_scores.load_head_terms(work, shared, params, grad_lse, has_grad_lse)
            grad_scores.compute_deltas(work, shared, out, deltas, in_chunk)
            grad_queries = Heads(grad_q, grad_q_rope, dim)
            _walk(work, shared, key_list, statistics, grad_queries, grad_keys, key_gradients)

    return mla_gradients


@dataclass(frozen=True)
class _OrderedList:
    """The query's row of `ordered`, and this thread's position in it."""

    ordered: Buffer
    in_chunk: Expr
    length: Expr
    rows: tuple[Expr, ...]  # those of a tile that this thread helps to copy
    next_slots: Buffer  # of those rows in the next tile, which are read a step ahead

    def slot(self, position: Expr) -> Expr:
        return T.if_then_else(position < self.length, self.ordered[self.in_chunk, position], -1)


@T.macro
def _open_list(work: Work, ordered: Buffer, in_chunk: Expr, length: Expr) -> _OrderedList:
    rows = keys.rows_of_thread(work.shape.keys, TEAM_THREADS)
    key_list = _OrderedList(ordered, in_chunk, length, rows, T.alloc_local((len(rows),), T.int32))
    for i, row in enumerate(rows):
        key_list.next_slots[i] = key_list.slot(row)
    return key_list


@T.macro
def _fetch_keys(work: Work, shared: Shared, key_list: _OrderedList, step: Expr) -> None:
    stage = step % work.shape.stages
    if step * work.shape.keys < key_list.length:
        slots = [materialize(key_list.next_slots[i]) for i in range(len(key_list.rows))]
        for i, row in enumerate(key_list.rows):
            key_list.next_slots[i] = key_list.slot((step + 1) * work.shape.keys + row)
            panels.store_shared_unfenced(shared.slots, (stage, row), slots[i])
        listed, tile = [Slot(slot, slot >= 0) for slot in slots], shared.tile(stage, work.cache.dim)
        keys.fetch(work.cache, listed, tile, key_list.rows, ALL_PANELS)


@T.macro
def _walk(
    work: Work,
    shared: Shared,
    key_list: _OrderedList,
    statistics: Buffer,
    grad_q: Heads,
    grad_keys: Buffer,
    key_gradients: Expr,
) -> None:
    shape, cores, dim, is_producer = work.shape, work.cores, work.cache.dim, work.team.index == 1
    dq_latent = T.alloc_local((work.column_count(LATENT_DIM) // 2,), T.float32)
    dq_rope = T.alloc_local((work.column_count(ROPE_DIM) // 2,), T.float32)
    mma.clear(dq_latent)
    mma.clear(dq_rope)
    softmaxes = [grad_scores.load_softmax(work, statistics, half) for half in HALVES]
    if shape.stages == 2 and is_producer:
        _fetch_keys(work, shared, key_list, 0)
    step = T.alloc_var(T.int32)
    step = 0
    while step * shape.keys < key_list.length:
        if shape.stages == 1:
            T.sync_threads()
            if is_producer:
                _fetch_keys(work, shared, key_list, step)
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        cores.fence()
        T.sync_threads()
        stage = step % shape.stages
        if is_producer:
            # While this team fetches, the other team's Q K^T has the tensor cores to itself.
            if shape.stages == 2:
                _fetch_keys(work, shared, key_list, step + 1)
            grad_scores.compute_grad_scores(work, shared, stage)
        else:
            grad_scores.recompute_probabilities(work, shared, stage, softmaxes)
        cores.fence()
        T.sync_threads()
        tile, ds = shared.tile(stage, dim), shared.grad_scores.from_row(work.warp_head)
        cores.gemm(ds, work.latent_part(tile).transpose(), dq_latent, shape.keys, add=True)
        if dim > LATENT_DIM:
            cores.gemm(ds, work.rope_part(tile).transpose(), dq_rope, shape.keys, add=True)
        slots = [materialize(shared.slots[stage, row]) for row in key_list.rows]
        cores.wait(dq_latent, dq_rope)
        if key_gradients != 0:
            key_gradient.add(work, shared, tile, slots, grad_keys)
        step += 1

    # The queries are no longer needed, so their gradient leaves by way of their tile.
    T.sync_threads()
    staged, head = shared.q.from_row(work.warp_head), work.first_head + work.warp_head
    corner = work.query, head, work.first_column(LATENT_DIM)
    mma.store_global(cores, dq_latent, work.latent_part(staged), grad_q.latent, corner)
    if dim > LATENT_DIM:
        corner = work.query, head, grad_q.rope.shape[2] - ROPE_DIM + work.first_column(ROPE_DIM)
        mma.store_global(cores, dq_rope, work.rope_part(staged), grad_q.rope, corner)
