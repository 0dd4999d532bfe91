"""The key-major kernels' partial rows, one for each slot of a query, and their merge.

A slot's rows are stored as [D / 32, group, 32], with each 32 columns in the order in which a quad
holds them, so that a warp writes adjacent 16-byte vectors straight from its registers. The merge
adds a query's rows in slot order, without atomics.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR, softmax
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, store_streaming
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import HALVES, own, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import LSE, ORIGIN, STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import row_statistics
from cann_ops_tilelang.attention.nsa.cuda.plan import Blocks, Heads

_THREADS = 256
# The loads that a thread of the merge has in flight.
_BATCH = 8
# The slots that `add_to` has in flight, at 2 rows and up to 4 loads each.
_ADDED_SLOTS = 4


@T.macro
def store(
    values: Buffer, half: int, factor: Expr, partials: Buffer, route: Expr, member: Expr
) -> None:
    """One of the thread's rows: that of a `member` of the group, for the slot at `route`."""
    vector = T.alloc_local((VECTOR,), partials.dtype)
    wide = T.alloc_local((VECTOR,), T.float32)
    parts = int(values.shape[1]) // 32
    first = materialize(member * 4 + T.get_thread_binding() % 4)
    for part in T.unroll(parts):
        for i in T.unroll(VECTOR):
            wide[i] = values[own(half, part * 4 + i // 2, i % 2)] * factor
        for i in T.vectorized(VECTOR):
            vector[i] = wide[i]
        column = part * (partials.shape[1] // parts) + first * VECTOR
        store_streaming(partials, (route, column), vector)


@T.macro
def add_to(
    values: Buffer, routes: Buffer, partials: Buffer, places: list[Expr], factor: Expr
) -> None:
    """Add all slots' rows to an accumulator. `places` has the route row of each of the thread's."""
    slots, dim = int(routes.shape[1]), int(values.shape[1])
    parts, group, batch = dim // 32, int(partials.shape[1]) // dim, min(_ADDED_SLOTS, slots)
    vectors = T.alloc_local((batch, 2, parts, VECTOR), partials.dtype)
    weight = materialize(factor)
    for first_slot in T.unroll(0, slots, batch, unroll_factor=1):
        for i in T.unroll(batch):
            for half in HALVES:
                slot = first_slot + i
                first = (own_row(half) % group * 4 + T.get_thread_binding() % 4) * VECTOR
                for part in T.unroll(parts):
                    for j in T.vectorized(VECTOR):
                        vectors[i, half, part, j] = 0
                if (slot < slots) & (routes[places[half], T.min(slot, slots - 1)] >= 0):
                    route = materialize(places[half] * slots + slot)
                    for part in T.unroll(parts):
                        for j in T.vectorized(VECTOR):
                            column = part * 32 * group + first + j
                            vectors[i, half, part, j] = partials[route, column]
        for i in T.unroll(batch):
            for half in HALVES:
                for part in T.unroll(parts):
                    for j in T.unroll(VECTOR):
                        value = T.cast(vectors[i, half, part, j], T.float32)
                        values[own(half, part * 4 + j // 2, j % 2)] += value * weight


def _place_in_slot(vector: Expr, group: int) -> tuple[Expr, Expr, Expr]:
    """Which 32 columns a slot's `vector`-th vector is from, whose row, and which lane stored it."""
    return vector // 4 // group, vector // 4 % group, vector % 4


def merge_program(heads: Heads, blocks: Blocks, *, weighted: bool) -> Program:
    """Outputs are `weighted` by their share of the softmax. Gradients are plain sums.

    For outputs, `out` and `statistics` come with the result for the shared blocks.
    """
    tokens, route_rows, route_slots = T.dynamic("tokens, route_rows, route_slots")
    across, slots = heads.group * heads.dim // VECTOR, blocks.slots
    batch = min(_BATCH, slots)
    # Whole tokens, so that a barrier keeps a row's statistics until all its threads have read them.
    cta_tokens = max(_THREADS // across, 1)

    @T.prim_func
    def nsa_merge(
        routes: T.Tensor((route_rows, slots), T.int32),
        partials: T.Tensor((route_slots, heads.group * heads.dim), heads.dtype),
        partial_statistics: T.Tensor((route_slots, heads.group, STATISTICS), T.float32),
        scale: T.float32,
        first_head: T.int32,
        chunk_heads: T.int32,
        first_token: T.int32,
        chunk_tokens: T.int32,
        out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        statistics: T.Tensor((tokens, heads.query, STATISTICS), T.float32),
    ) -> None:
        grid = T.ceildiv(chunk_tokens, cta_tokens), chunk_heads
        name = "nsa_merge_outputs" if weighted else "nsa_merge_gradients"
        with T.Kernel(*grid, threads=cta_tokens * across, name=name) as (cta, head):
            softmax.fast_exponentials()
            vectors = T.alloc_local((batch, VECTOR), heads.dtype)
            of_slots = T.alloc_local((batch, STATISTICS), T.float32)
            weights = T.alloc_local((batch,), T.float32)
            total = T.alloc_local((VECTOR,), T.float32)
            merged = _Merged(*[T.alloc_local((1,), T.float32) for _ in range(3)])
            # The last tokens' rows were written last, so some of them are still in L2.
            token = materialize((grid[0] - 1 - cta) * cta_tokens + T.get_thread_binding() // across)
            vector = T.get_thread_binding() % across
            part, member, lane = _place_in_slot(vector, heads.group)
            index = first_token + token, (first_head + head) * heads.group + member
            column = part * 32 + lane * 2
            if token < chunk_tokens:
                route = materialize(head * chunk_tokens + token)
                if weighted:
                    for octet in T.unroll(4):
                        for j in T.vectorized(2):
                            total[2 * octet + j] = out[(*index, column + 8 * octet + j)]
                    _start_merge(merged, *row_statistics.load(statistics, index, True, 0.0))
                else:
                    T.clear(total)
                for first_slot in T.unroll(0, slots, batch, unroll_factor=1):
                    for i in T.unroll(batch):
                        slot = first_slot + i
                        for j in T.vectorized(STATISTICS):
                            of_slots[i, j] = -INFINITY
                        for j in T.vectorized(VECTOR):
                            vectors[i, j] = 0
                        if (slot < slots) & (routes[route, T.min(slot, slots - 1)] >= 0):
                            for j in T.vectorized(VECTOR):
                                vectors[i, j] = partials[route * slots + slot, vector * VECTOR + j]
                            if weighted:
                                for j in T.vectorized(STATISTICS):
                                    of_slots[i, j] = partial_statistics[
                                        route * slots + slot, member, j
                                    ]
                    if weighted:
                        _weigh(weights, of_slots, scale * LOG2_E, merged, total)
                    for i in T.unroll(batch):
                        for j in T.unroll(VECTOR):
                            total[j] += T.cast(vectors[i, j], T.float32) * (
                                weights[i] if weighted else 1
                            )

                if weighted:
                    factor = materialize(T.Select(merged.total[0] == 0, 0.0, 1 / merged.total[0]))
                    for j in T.unroll(VECTOR):
                        total[j] *= factor
                for octet in T.unroll(4):
                    for j in T.vectorized(2):
                        out[(*index, column + 8 * octet + j)] = total[2 * octet + j]
            if weighted:
                T.sync_threads()
                if (token < chunk_tokens) & (part == 0) & (lane == 0):
                    lse = merged.peak[0] + T.log2(merged.total[0])
                    row_statistics.store(statistics, index, _or_zero(merged.origin[0]), lse)

    return nsa_merge


@dataclass(frozen=True)
class _Merged:
    """A softmax over a row's slots, whose logits are their log-sum-exps."""

    origin: Buffer  # the highest of theirs; like `peak`, -inf until one of them has a key
    peak: Buffer
    total: Buffer


@T.macro
def _start_merge(merged: _Merged, origin: Expr, lse: Expr) -> None:
    merged.origin[0] = T.Select(lse == -INFINITY, -INFINITY, origin)
    merged.peak[0] = lse
    merged.total[0] = 1


@T.macro
def _weigh(
    weights: Buffer, of_slots: Buffer, scale: Expr, merged: _Merged, earlier_sum: Buffer
) -> None:
    """Weigh some more slots. The sum of the earlier ones is brought to the same peak."""
    batch = int(of_slots.shape[0])
    earlier_origin = materialize(merged.origin[0])
    for i in T.unroll(batch):
        merged.origin[0] = T.max(merged.origin[0], of_slots[i, ORIGIN])
    origin = materialize(_or_zero(merged.origin[0]))
    earlier_peak = materialize(merged.peak[0] + (earlier_origin - origin) * scale)
    merged.peak[0] = earlier_peak
    for i in T.unroll(batch):
        weights[i] = of_slots[i, LSE] + (of_slots[i, ORIGIN] - origin) * scale
        merged.peak[0] = T.max(merged.peak[0], weights[i])
    shift = materialize(_or_zero(merged.peak[0]))
    decay = materialize(T.exp2(earlier_peak - shift))
    merged.total[0] *= decay
    for j in T.unroll(VECTOR):
        earlier_sum[j] *= decay
    for i in T.unroll(batch):
        weights[i] = T.exp2(weights[i] - shift)
        merged.total[0] += weights[i]


def _or_zero(maximum: Expr) -> Expr:
    return T.Select(maximum == -INFINITY, 0.0, maximum)
