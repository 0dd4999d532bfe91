"""The key-major kernels' partial rows, one for each slot of a query, and their merge.

A slot's rows are stored as [D / 32, group, 32], with each 32 columns in the order in which a quad
holds them, so that a warp writes adjacent 16-byte vectors straight from its registers. The merge
adds a query's rows in slot order, without atomics.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import Program, softmax
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, pinned, store_streaming
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import VECTOR, own
from cann_ops_tilelang.attention.nsa.cuda.plan import Blocks, Heads

_THREADS = 256
# The loads that a thread of the merge has in flight.
_BATCH = 8


@T.macro
def store(
    values: Buffer, half: int, factor: Expr, partials: Buffer, route: Expr, member: Expr
) -> None:
    """One of the thread's rows: that of a `member` of the group, for the slot at `route`."""
    vector = T.alloc_local((VECTOR,), partials.dtype)
    wide = T.alloc_local((VECTOR,), T.float32)
    parts = int(values.shape[1]) // 32
    first = pinned(member * 4 + T.get_thread_binding() % 4)
    for part in T.unroll(parts):
        for i in T.unroll(VECTOR):
            wide[i] = values[own(half, part * 4 + i // 2, i % 2)] * factor
        for i in T.vectorized(VECTOR):
            vector[i] = wide[i]
        column = part * (partials.shape[1] // parts) + first * VECTOR
        store_streaming(partials, (route, column), vector)


def _place_in_slot(vector: Expr, group: int) -> tuple[Expr, Expr, Expr]:
    """Which 32 columns a slot's `vector`-th vector is from, whose row, and which lane stored it."""
    return vector // 4 // group, vector // 4 % group, vector % 4


def merge_program(heads: Heads, blocks: Blocks, *, weighted: bool) -> Program:
    """Outputs are `weighted` by their share of the softmax. Gradients are plain sums.

    For outputs, `out` and `shared_lse` come with the result for the shared blocks.
    """
    tokens, route_rows, route_slots = T.dynamic("tokens, route_rows, route_slots")
    across, slots = heads.group * heads.dim // VECTOR, blocks.slots
    batch = min(_BATCH, slots)

    @T.prim_func
    def nsa_merge(
        routes: T.Tensor((route_rows, slots), T.int32),
        partials: T.Tensor((route_slots, heads.group * heads.dim), heads.dtype),
        partial_lse: T.Tensor((route_slots, heads.group), T.float32),
        shared_lse: T.Tensor((tokens, heads.query), T.float32),
        first_head: T.int32,
        chunk_heads: T.int32,
        first_token: T.int32,
        chunk_tokens: T.int32,
        out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        lse: T.Tensor((tokens, heads.query), T.float32),
    ) -> None:
        grid = T.ceildiv(chunk_tokens * across, _THREADS), chunk_heads
        name = "nsa_merge_outputs" if weighted else "nsa_merge_gradients"
        with T.Kernel(*grid, threads=_THREADS, name=name) as (cta, head):
            softmax.fast_exponentials()
            vectors = T.alloc_local((batch, VECTOR), heads.dtype)
            weights = T.alloc_local((batch,), T.float32)
            total = T.alloc_local((VECTOR,), T.float32)
            peak, weight_sum = T.alloc_var(T.float32), T.alloc_var(T.float32)
            # The last tokens' rows were written last, so some of them are still in L2.
            thread = pinned((grid[0] - 1 - cta) * _THREADS + T.get_thread_binding())
            token, vector = thread // across, thread % across
            part, member, lane = _place_in_slot(vector, heads.group)
            if token < chunk_tokens:
                route = pinned(head * chunk_tokens + token)
                index = first_token + token, (first_head + head) * heads.group + member
                column = part * 32 + lane * 2
                if weighted:
                    for octet in T.unroll(4):
                        for j in T.vectorized(2):
                            total[2 * octet + j] = out[(*index, column + 8 * octet + j)]
                    peak = shared_lse[index]
                    weight_sum = 1
                else:
                    T.clear(total)
                for first_slot in T.unroll(0, slots, batch, unroll_factor=1):
                    for i in T.unroll(batch):
                        slot = first_slot + i
                        weights[i] = -INFINITY
                        for j in T.vectorized(VECTOR):
                            vectors[i, j] = 0
                        if (slot < slots) & (routes[route, T.min(slot, slots - 1)] >= 0):
                            for j in T.vectorized(VECTOR):
                                vectors[i, j] = partials[route * slots + slot, vector * VECTOR + j]
                            if weighted:
                                weights[i] = partial_lse[route * slots + slot, member]
                    if weighted:
                        before = pinned(peak)
                        for i in T.unroll(batch):
                            peak = T.max(peak, weights[i])
                        shift = T.Select(peak == -INFINITY, 0.0, peak)
                        decay = T.exp2(before - shift)
                        weight_sum *= decay
                        for j in T.unroll(VECTOR):
                            total[j] *= decay
                        for i in T.unroll(batch):
                            weights[i] = T.exp2(weights[i] - shift)
                            weight_sum += weights[i]
                    for i in T.unroll(batch):
                        for j in T.unroll(VECTOR):
                            total[j] += T.cast(vectors[i, j], T.float32) * (
                                weights[i] if weighted else 1
                            )

                if weighted:
                    factor = pinned(T.Select(weight_sum == 0, 0.0, 1 / weight_sum))
                    for j in T.unroll(VECTOR):
                        total[j] *= factor
                    if (part == 0) & (lane == 0):
                        lse[index] = peak + T.log2(weight_sum)
                for octet in T.unroll(4):
                    for j in T.vectorized(2):
                        out[(*index, column + 8 * octet + j)] = total[2 * octet + j]

    return nsa_merge
