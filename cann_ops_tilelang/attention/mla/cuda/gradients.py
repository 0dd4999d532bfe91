"""The backward pass. A CTA has one query and a group of its heads, and walks the query's list.

    P = softmax(scale * Q K^T)        dS = scale * P * (dO V^T - delta)
    dQ = dS K                         dK += dS^T Q + P^T dO

`delta` is `O . dO`. V is K's first 512 columns, so its gradient `P^T dO` is added to those of dK.
`grad_scores.py` has the terms that a sink and the log-sum-exp's gradient add.

The speed at which L2 adds to dK is the limit. So those adds have a team of their own, which keeps
L2 busy while the two score teams work on the next tiles:

    P team (`grad_scores.py`)   dS team                             dK team (`key_gradient.py`)
    -------------- the tile has arrived --------------
    start to fetch the next     dO V^T
    S = Q K^T
    P -------- handed over ---> dS
                                dS and P to shared memory --------> after every second tile:
    -------------------- barrier ---------------------              dS and P to registers
    dQ += dS K, first half      dQ += dS K, second half             for each batch of columns:
                                                                        dS^T Q + P^T dO
                                                                        atomic adds

dQ stays in registers, and the halves are those of its columns.
"""

from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda import fixed_point, l2, mma, panels, softmax
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cuda import (
    backward_loads,
    grad_scores,
    key_gradient,
    keys,
    plan,
    row_stats,
)
from cann_ops_tilelang.attention.mla.cuda.backward_cta import (
    DK_TEAM,
    DS_TEAM,
    P_TEAM,
    PAIR_READ,
    PAIR_WRITTEN,
    SCORE_TEAMS_MEET,
    TEAM_THREADS,
    Shared,
    Work,
    allocate_shared,
)
from cann_ops_tilelang.attention.mla.cuda.backward_loads import Producer
from cann_ops_tilelang.attention.mla.cuda.grad_scores import HeadTerms
from cann_ops_tilelang.attention.mla.cuda.keys import Cache, Heads
from cann_ops_tilelang.attention.mla.formats import BF16, LATENT_DIM, ROPE_DIM

_TEAMS = 3
# With WGMMA, dQ takes 144 registers of each thread of the score teams. The dK team gets the rest.
_SCORE_REGISTERS, _DK_REGISTERS = 192, 120


def gradients_program(
    group_heads: int, dim: int, has_extra: bool, deterministic: bool, arch: str
) -> Program:
    """A launch takes a chunk of the queries. `ordered` and `lengths` come from `order.py`.

    If `deterministic`, `grad_keys` is in fixed point, with the `bounds` of `key_bounds.py`. With
    `has_extra`, its rows are those of the first cache and then those of `extra`.
    """
    shape = plan.backward_shape(group_heads, arch)
    tokens, chunk, slots, bounded = T.dynamic("tokens, chunk, slots, bounded", T.int64)
    heads, entries = T.dynamic("heads, entries")
    grad_q_width, grad_q_rope_width = T.dynamic("grad_q_width, grad_q_rope_width", T.int64)
    latent_type, rope_type = keys.cache_parameters(BF16)
    extra_type, _ = keys.cache_parameters(BF16, "extra_")
    prelude = l2.PRELUDE + panels.PRELUDE + key_gradient.PRELUDE

    @T.prim_func
    def mla_gradients(
        q: keys.heads_parameter("q", tokens, heads),
        q_rope: keys.heads_parameter("q_rope", tokens, heads),
        latent: latent_type(),
        rope: rope_type(),
        page_factor: T.int64,
        page_shift: T.int32,
        extra: extra_type(),
        extra_factor: T.int64,
        extra_shift: T.int32,
        out: T.Tensor((tokens, heads, LATENT_DIM), T.bfloat16),
        grad_out: keys.heads_parameter("grad_out", tokens, heads, LATENT_DIM),
        grad_lse: T.Tensor((tokens, heads), T.float32),
        has_grad_lse: T.int32,
        sinks: row_stats.sinks_parameter(),
        has_sinks: T.int32,
        grad_q: T.Tensor((tokens, heads, grad_q_width), T.bfloat16),
        grad_q_rope: T.Tensor((tokens, heads, grad_q_rope_width), T.bfloat16),
        grad_keys: T.Tensor((slots, dim), T.int64 if deterministic else T.float32),
        bounds: fixed_point.bounds_parameter(bounded),
        key_gradients: T.int32,
        ordered: T.Tensor((chunk, entries), T.int32),
        lengths: T.Tensor((chunk,), T.int32),
        statistics: row_stats.statistics_parameter(tokens, heads),
        deltas: T.Tensor((chunk, heads), T.float32),
        scale: T.float32,
        first_query: T.int32,
        query_count: T.int32,
    ) -> None:
        grid = T.ceildiv(heads, group_heads), query_count
        with T.Kernel(*grid, threads=_TEAMS * TEAM_THREADS, prelude=prelude) as (group, row):
            softmax.fast_exponentials()
            team = join_team(TEAM_THREADS, _TEAMS).index
            work = Work(
                shape,
                Cache(BF16, latent, rope, dim, page_factor, page_shift),
                Cache(BF16, extra, extra, dim, extra_factor, extra_shift) if has_extra else None,
                query=materialize(first_query + row),
                first_head=group * group_heads,
                scale=scale,
                slots=ordered,
                in_chunk=row,
                lengths=lengths,
            )
            shared = allocate_shared(work)
            if team == DK_TEAM:
                if shape.uses_wgmma:
                    T.set_max_nreg(_DK_REGISTERS, 0)
                if key_gradients != 0:
                    sums = key_gradient.Sums(grad_keys, bounds if deterministic else None)
                    key_gradient.run(work.with_length(), shared, sums)
            else:
                if shape.uses_wgmma:
                    T.set_max_nreg(_SCORE_REGISTERS, 1)
                params = row_stats.SoftmaxParams(statistics, sinks, has_sinks, scale)
                work = work.with_length()
                queries = Heads(q, q_rope, dim)
                producer = backward_loads.start(work, shared, team, queries, grad_out, out)
                terms = [
                    grad_scores.load_head_terms(work, params, grad_lse, has_grad_lse, half)
                    for half in HALVES
                ]
                backward_loads.compute_deltas(work, shared, out)
                _save_deltas(work, shared, deltas)
                walk = _Walk(producer, terms, Heads(grad_q, grad_q_rope, dim), key_gradients != 0)
                if team == P_TEAM:
                    _run_score_team(work, shared, walk, P_TEAM)
                else:
                    _run_score_team(work, shared, walk, DS_TEAM)

    return mla_gradients


@dataclass(frozen=True)
class _Walk:
    producer: Producer
    heads: list[HeadTerms]  # this thread's two
    grad_q: Heads
    has_dk_team: Expr


@T.macro
def _save_deltas(work: Work, shared: Shared, deltas: Buffer) -> None:
    """`sink_gradient.py` needs them."""
    row = T.get_thread_binding()
    if row < T.min(work.shape.heads, deltas.shape[1] - work.first_head):
        deltas[work.in_chunk, work.first_head + row] = shared.deltas[row]


@T.macro
def _run_score_team(work: Work, shared: Shared, walk: _Walk, team: int) -> None:
    cores, has_rope = work.cores, work.cache.dim > LATENT_DIM
    dq_latent = T.alloc_local((work.column_count(LATENT_DIM) // 2,), T.float32)
    dq_rope = T.alloc_local((work.column_count(ROPE_DIM) // 2,), T.float32)
    mma.clear(dq_latent)
    mma.clear(dq_rope)
    deltas = [materialize(shared.deltas[work.own_head(half)]) for half in HALVES]
    step = T.alloc_var(T.int32)
    step = 0
    while work.has_step(step):
        backward_loads.begin_step(walk.producer, team, step)
        if team == P_TEAM:
            probabilities = grad_scores.recompute_probabilities(work, shared, step, walk.heads)
            if walk.has_dk_team & (step % 2 == 0) & (step > 0):
                PAIR_READ.sync()
            grad_scores.hand_over(work, shared, step, probabilities)
        else:
            results = grad_scores.compute_grad_scores(work, shared, step, walk.heads, deltas)
            grad_scores.store(work, shared, step, *results)
            if walk.has_dk_team & ((step % 2 == 1) | ~work.has_step(step + 1)):
                PAIR_WRITTEN.arrive()
            cores.fence()
        SCORE_TEAMS_MEET.sync()
        tile, ds = shared.tile(step), shared.grad_scores(step).from_row(work.warp_head)
        depth = work.shape.keys
        cores.gemm(ds, work.latent_part(team, tile).transpose(), dq_latent, depth, add=True)
        if has_rope:
            cores.gemm(ds, work.rope_part(team, tile).transpose(), dq_rope, depth, add=True)
        cores.wait(dq_latent, dq_rope)
        step += 1

    # The dK team still reads the queries, so their gradient leaves by way of the keys' stages.
    SCORE_TEAMS_MEET.sync()
    staged = replace(shared.keys, rows=work.shape.heads).from_row(work.warp_head)
    # With the head inlined into each 64-bit offset, the kernel took 9% longer at 64 heads.
    head, target = materialize(work.first_head + work.warp_head), walk.grad_q
    corner = work.query, head, work.first_column(team, LATENT_DIM)
    mma.store_global(cores, dq_latent, work.latent_part(team, staged), target.latent, corner)
    if has_rope:
        column = target.rope.shape[2] - ROPE_DIM + work.first_column(team, ROPE_DIM)
        corner = work.query, head, column
        mma.store_global(cores, dq_rope, work.rope_part(team, staged), target.rope, corner)
