"""The layout of the partial results that the key-major kernels write.

Each pick of each token has a *partial row*: what that one tile of keys gives to every head of the
group. It is stored as [D / 32, group, 32]. Within a *segment* of 32 columns, the columns are in the
order in which a quad holds them. So a warp writes adjacent 16-byte vectors straight from its
accumulator.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, store_streaming
from cann_ops_tilelang._cuda.tiles import HALVES, own, own_row

# The picks whose loads `add_to` has in flight. Each has 2 rows, of up to 4 loads.
_ADDED_PICKS = 4


@T.macro
def store(
    values: Buffer, half: int, factor: Expr, partials: Buffer, partial_row: Expr, member: Expr
) -> None:
    """Write one of the thread's two accumulator rows, as one `member` of a partial row."""
    vector = T.alloc_local((VECTOR,), partials.dtype)
    wide = T.alloc_local((VECTOR,), T.float32)
    segments = int(values.shape[1]) // 32
    first = materialize(member * 4 + T.get_thread_binding() % 4)
    for segment in T.unroll(segments):
        for i in T.unroll(VECTOR):
            wide[i] = values[own(half, segment * 4 + i // 2, i % 2)] * factor
        for i in T.vectorized(VECTOR):
            vector[i] = wide[i]
        column = segment * (partials.shape[1] // segments) + first * VECTOR
        store_streaming(partials, (partial_row, column), vector)


@T.macro
def add_to(
    values: Buffer, routes: Buffer, partials: Buffer, route_rows: list[Expr], factor: Expr
) -> None:
    """Add the partial rows of all routed picks, times `factor`, to an accumulator.

    `route_rows` has the row of `routes` for each of the thread's two rows.
    """
    picks, dim = int(routes.shape[1]), int(values.shape[1])
    segments, group, batch = dim // 32, int(partials.shape[1]) // dim, min(_ADDED_PICKS, picks)
    vectors = T.alloc_local((batch, 2, segments, VECTOR), partials.dtype)
    weight = materialize(factor)
    for first_pick in T.unroll(0, picks, batch, unroll_factor=1):
        for i in T.unroll(batch):
            for half in HALVES:
                pick = first_pick + i
                first = (own_row(half) % group * 4 + T.get_thread_binding() % 4) * VECTOR
                for segment in T.unroll(segments):
                    for j in T.vectorized(VECTOR):
                        vectors[i, half, segment, j] = 0
                if (pick < picks) & (routes[route_rows[half], T.min(pick, picks - 1)] >= 0):
                    partial_row = materialize(route_rows[half] * picks + pick)
                    for segment in T.unroll(segments):
                        for j in T.vectorized(VECTOR):
                            column = segment * 32 * group + first + j
                            vectors[i, half, segment, j] = partials[partial_row, column]
        for i in T.unroll(batch):
            for half in HALVES:
                for segment in T.unroll(segments):
                    for j in T.unroll(VECTOR):
                        value = T.cast(vectors[i, half, segment, j], T.float32)
                        values[own(half, segment * 4 + j // 2, j % 2)] += value * weight


def locate_vector(vector: Expr, group: int) -> tuple[Expr, Expr, Expr]:
    """The segment and the member of a partial row's vector, and the lane of a quad that held it."""
    return vector // 4 // group, vector // 4 % group, vector % 4
