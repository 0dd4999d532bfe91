"""The deterministic backward pass's first kernel, which bounds what each key's gradient will get.

    bound[key] = max over its queries and heads of  heads * (|dS| * max|Q| + P * max|dO|)

No column of one CTA's `dS^T Q + P^T dO` exceeds that, and `_cuda/fixed_point.py` takes the key's
scale from it. The kernel is the two score teams of `gradients.py`, without their GEMM for dQ.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, fixed_point, l2, panels, softmax, tiles
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._cuda.fixed_point import magnitude
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile, lane
from cann_ops_tilelang._cuda.primitives import Buffer, materialize, max_over_lanes
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cuda import backward_loads, grad_scores, keys, plan, row_stats
from cann_ops_tilelang.attention.mla.cuda.backward_cta import (
    DS_TEAM,
    P_TEAM,
    SCORE_TEAMS,
    SCORE_TEAMS_MEET,
    SCORE_THREADS,
    TEAM_THREADS,
    Shared,
    Work,
    allocate_shared,
)
from cann_ops_tilelang.attention.mla.cuda.backward_loads import Producer
from cann_ops_tilelang.attention.mla.cuda.grad_scores import HeadTerms
from cann_ops_tilelang.attention.mla.cuda.keys import Cache, Heads
from cann_ops_tilelang.attention.mla.formats import BF16, LATENT_DIM


def key_bounds_program(group_heads: int, dim: int, has_extra: bool, arch: str) -> Program:
    shape = plan.backward_shape(group_heads, arch)
    tokens, chunk, slots = T.dynamic("tokens, chunk, slots", T.int64)
    heads, entries = T.dynamic("heads, entries")
    latent_type, rope_type = keys.cache_parameters(BF16)
    extra_type, _ = keys.cache_parameters(BF16, "extra_")
    prelude = l2.PRELUDE + panels.PRELUDE

    @T.prim_func
    def mla_key_bounds(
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
        bounds: fixed_point.bounds_parameter(slots),
        ordered: T.Tensor((chunk, entries), T.int32),
        lengths: T.Tensor((chunk,), T.int32),
        statistics: row_stats.statistics_parameter(tokens, heads),
        scale: T.float32,
        first_query: T.int32,
        query_count: T.int32,
    ) -> None:
        grid = T.ceildiv(heads, group_heads), query_count
        with T.Kernel(*grid, threads=SCORE_THREADS, prelude=prelude) as (group, row):
            softmax.fast_exponentials()
            team = join_team(TEAM_THREADS, SCORE_TEAMS).index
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
            ).with_length()
            shared = allocate_shared(work)
            largest = panels.table((2, group_heads), T.int32)
            params = row_stats.SoftmaxParams(statistics, sinks, has_sinks, scale)
            queries = Heads(q, q_rope, dim)
            producer = backward_loads.start(work, shared, team, queries, grad_out, out)
            terms = [
                grad_scores.load_head_terms(work, params, grad_lse, has_grad_lse, half)
                for half in HALVES
            ]
            backward_loads.compute_deltas(work, shared, out)
            _find_largest(work, shared.q, dim, largest, 0)
            _find_largest(work, shared.grad_out, LATENT_DIM, largest, 1)
            SCORE_TEAMS_MEET.sync()
            if team == P_TEAM:
                _run_p_team(work, shared, producer, terms, bounds)
            else:
                _run_ds_team(work, shared, producer, terms, largest, bounds)

    return mla_key_bounds


@T.macro
def _find_largest(work: Work, tile: Tile, dim: int, largest: Buffer, plane: int) -> None:
    """Each head's largest `magnitude`."""
    for head in backward_loads.own_heads(work):
        if head < work.shape.heads:
            found = T.alloc_var(T.int32)
            found = 0
            for panel in T.unroll(dim // PANEL):
                vector = backward_loads.read_own_vector(tile, head, panel)
                for i in T.unroll(VECTOR):
                    found = T.max(found, magnitude(vector[i]))
            max_over_lanes(found, ROW_LANES)
            if keys.row_lane() == 0:
                largest[plane, head] = found


@T.macro
def _run_p_team(
    work: Work, shared: Shared, producer: Producer, heads: list[HeadTerms], bounds: Buffer
) -> None:
    """It also counts the terms: one for each entry of the list."""
    step = T.alloc_var(T.int32)
    step = 0
    backward_loads.begin_step(producer, P_TEAM, 0)
    while work.has_step(step):
        slot = materialize(work.slot(step * work.shape.keys + lane()))
        probabilities = grad_scores.recompute_probabilities(work, shared, step, heads)
        grad_scores.hand_over(work, shared, step, probabilities)
        if (T.get_thread_binding() < work.shape.keys) & (slot >= 0):
            fixed_point.count_terms(bounds, slot, 1)
        backward_loads.begin_step(producer, P_TEAM, step + 1)
        step += 1


@T.macro
def _run_ds_team(
    work: Work,
    shared: Shared,
    producer: Producer,
    heads: list[HeadTerms],
    largest: Buffer,
    bounds: Buffer,
) -> None:
    """In the end each lane has the bound of one key, over its warp's 16 heads."""
    deltas = [materialize(shared.deltas[work.own_head(half)]) for half in HALVES]
    q_max, grad_out_max = (
        [materialize(T.reinterpret(largest[n, work.own_head(half)], T.float32)) for half in HALVES]
        for n in (0, 1)
    )
    step, found = T.alloc_var(T.int32), T.alloc_local((work.keys // 4,), T.int32)
    # A thread has these many keys, and the eight lanes that share them take one each.
    own = lane() // 4 % int(found.shape[0])
    key = work.part * work.keys + tiles.own_column(own // 2, own % 2)
    step = 0
    backward_loads.begin_step(producer, DS_TEAM, 0)
    while work.has_step(step):
        slot = materialize(work.slot(step * work.shape.keys + key))
        ds, p = grad_scores.compute_grad_scores(work, shared, step, heads, deltas)
        # The P team need not wait for the rest.
        backward_loads.begin_step(producer, DS_TEAM, step + 1)
        for n in T.unroll(found.shape[0]):
            found[n] = 0
            for half in HALVES:
                at = register(half, n // 2, n % 2)
                term = T.abs(ds[at]) * q_max[half] + p[at] * grad_out_max[half]
                found[n] = T.max(found[n], magnitude(term * work.shape.heads))
        _max_over_quads(found)
        if slot >= 0:
            fixed_point.raise_bound(bounds, slot, found[0])
        step += 1


@T.macro
def _max_over_quads(values: Buffer) -> None:
    """Leave in `values[0]` of quad `q` the warp's maximum of `values[q % len(values)]`.

    While a lane has several values, each round passes half of them on, and keeps the others.
    """
    for apart in (4, 2, 1):
        if apart >= int(values.shape[0]):
            for n in T.unroll(values.shape[0]):
                values[n] = T.max(values[n], T.shfl_xor(values[n], 4 * apart))
        else:
            is_upper = lane() & 4 * apart != 0
            for n in T.unroll(apart):
                kept = materialize(T.Select(is_upper, values[n + apart], values[n]))
                sent = T.Select(is_upper, values[n], values[n + apart])
                values[n] = T.max(kept, T.shfl_xor(sent, 4 * apart))
