"""Combines the partial rows of each query, in the order of its picks and without atomics.

    lse    = log2(sum_p exp2(lse[p]))
    out    = sum_p exp2(lse[p] - lse) * partial[p]
    grad_q = sum_p partial[p]

Here `p` is each routed pick. For `out` it is also the result of the query-major kernel, which is
updated in place. Each `lse[p]` is first moved to a common origin. A thread has one vector of a
token's partial rows.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR, softmax
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.softmax import INFINITY, max_or_zero
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import LSE, ORIGIN, STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import row_statistics
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.selected.cuda.partials import locate_vector
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks

_THREADS = 256
# The loads that a thread has in flight.
_BATCH = 8


def combine_program(heads: Heads, blocks: Blocks, *, weighted: bool) -> Program:
    """Outputs are `weighted` by their share of the softmax. Gradients are plain sums.

    For outputs, `out` and `statistics` come with the result for the shared blocks.
    """
    tokens, route_rows, partial_rows = T.dynamic("tokens, route_rows, partial_rows")
    across, picks = heads.group * heads.dim // VECTOR, blocks.picks
    batch = min(_BATCH, picks)
    # Whole tokens, so that a barrier keeps a row's statistics until all its threads have read them.
    cta_tokens = max(_THREADS // across, 1)

    @T.prim_func
    def nsa_combine(
        routes: T.Tensor((route_rows, picks), T.int32),
        partials: T.Tensor((partial_rows, heads.group * heads.dim), heads.dtype),
        partial_statistics: T.Tensor((partial_rows, heads.group, STATISTICS), T.float32),
        scale: T.float32,
        first_head: T.int32,
        chunk_heads: T.int32,
        first_token: T.int32,
        chunk_tokens: T.int32,
        out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        statistics: T.Tensor((tokens, heads.query, STATISTICS), T.float32),
    ) -> None:
        grid = T.ceildiv(chunk_tokens, cta_tokens), chunk_heads
        name = "nsa_combine_outputs" if weighted else "nsa_combine_gradients"
        with T.Kernel(*grid, threads=cta_tokens * across, name=name) as (cta, head):
            softmax.fast_exponentials()
            vectors = T.alloc_local((batch, VECTOR), heads.dtype)
            of_picks = T.alloc_local((batch, STATISTICS), T.float32)
            weights = T.alloc_local((batch,), T.float32)
            total = T.alloc_local((VECTOR,), T.float32)
            combined = _Combined(*[T.alloc_local((1,), T.float32) for _ in range(3)])
            # The last tokens' rows were written last, so some of them are still in L2.
            token = materialize((grid[0] - 1 - cta) * cta_tokens + T.get_thread_binding() // across)
            vector = T.get_thread_binding() % across
            segment, member, lane = locate_vector(vector, heads.group)
            index = first_token + token, (first_head + head) * heads.group + member
            column = segment * 32 + lane * 2
            if token < chunk_tokens:
                route_row = materialize(head * chunk_tokens + token)
                if weighted:
                    for octet in T.unroll(4):
                        for j in T.vectorized(2):
                            total[2 * octet + j] = out[(*index, column + 8 * octet + j)]
                    _start_softmax(combined, *row_statistics.load(statistics, index, True, 0.0))
                else:
                    T.clear(total)
                for first_pick in T.unroll(0, picks, batch, unroll_factor=1):
                    for i in T.unroll(batch):
                        pick = first_pick + i
                        for j in T.vectorized(STATISTICS):
                            of_picks[i, j] = -INFINITY
                        for j in T.vectorized(VECTOR):
                            vectors[i, j] = 0
                        if (pick < picks) & (routes[route_row, T.min(pick, picks - 1)] >= 0):
                            for j in T.vectorized(VECTOR):
                                vectors[i, j] = partials[
                                    route_row * picks + pick, vector * VECTOR + j
                                ]
                            if weighted:
                                for j in T.vectorized(STATISTICS):
                                    of_picks[i, j] = partial_statistics[
                                        route_row * picks + pick, member, j
                                    ]
                    if weighted:
                        _weigh(weights, of_picks, scale * LOG2_E, combined, total)
                    for i in T.unroll(batch):
                        for j in T.unroll(VECTOR):
                            total[j] += T.cast(vectors[i, j], T.float32) * (
                                weights[i] if weighted else 1
                            )

                if weighted:
                    factor = materialize(
                        T.Select(combined.row_sum[0] == 0, 0.0, 1 / combined.row_sum[0])
                    )
                    for j in T.unroll(VECTOR):
                        total[j] *= factor
                for octet in T.unroll(4):
                    for j in T.vectorized(2):
                        out[(*index, column + 8 * octet + j)] = total[2 * octet + j]
            if weighted:
                T.sync_threads()
                if (token < chunk_tokens) & (segment == 0) & (lane == 0):
                    lse = combined.row_max[0] + T.log2(combined.row_sum[0])
                    row_statistics.store(statistics, index, max_or_zero(combined.origin[0]), lse)

    return nsa_combine


@dataclass(frozen=True)
class _Combined:
    """A softmax over a row's picks, whose logits are their log-sum-exps."""

    origin: Buffer  # the highest of their origins; like `row_max`, -inf until a pick has a key
    row_max: Buffer
    row_sum: Buffer


@T.macro
def _start_softmax(combined: _Combined, origin: Expr, lse: Expr) -> None:
    combined.origin[0] = T.Select(lse == -INFINITY, -INFINITY, origin)
    combined.row_max[0] = lse
    combined.row_sum[0] = 1


@T.macro
def _weigh(
    weights: Buffer, of_picks: Buffer, scale: Expr, combined: _Combined, earlier_sum: Buffer
) -> None:
    """Find the weights of some more picks, and rescale the sum of the earlier ones to match."""
    batch = int(of_picks.shape[0])
    earlier_origin = materialize(combined.origin[0])
    for i in T.unroll(batch):
        combined.origin[0] = T.max(combined.origin[0], of_picks[i, ORIGIN])
    origin = materialize(max_or_zero(combined.origin[0]))
    earlier_max = materialize(combined.row_max[0] + (earlier_origin - origin) * scale)
    combined.row_max[0] = earlier_max
    for i in T.unroll(batch):
        weights[i] = of_picks[i, LSE] + (of_picks[i, ORIGIN] - origin) * scale
        combined.row_max[0] = T.max(combined.row_max[0], weights[i])
    shift = materialize(max_or_zero(combined.row_max[0]))
    rescale = materialize(T.exp2(earlier_max - shift))
    combined.row_sum[0] *= rescale
    for j in T.unroll(VECTOR):
        earlier_sum[j] *= rescale
    for i in T.unroll(batch):
        weights[i] = T.exp2(weights[i] - shift)
        combined.row_sum[0] += weights[i]
