"""The gated sum of the branches, and the gradient of the gates."""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, sum_over_lanes
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, COMPRESSED, SELECTED
from cann_ops_tilelang.attention.nsa.cuda.query_tiles import Rows

THREADS = 256


@T.macro
def mix(sliding: Buffer, rows: Rows, branches: Buffer, gates: Buffer, out: Buffer) -> None:
    """Ends the sliding branch's kernel, whose own rows are still in shared memory."""
    vectors = tiles.stored_vectors(rows.heads.dim)
    # All loads come first, so that they overlap. Rows past the end repeat the last one's.
    last = materialize(rows.queries.tokens * rows.heads.group - 1)
    places = [(rows.locate(T.min(row, last))[0], column) for row, column in vectors]
    earlier = [
        [load_vector(branches, (branch, *index), column) for branch in (COMPRESSED, SELECTED)]
        for index, column in places
    ]
    factors = [[materialize(gates[(*index, b)]) for b in range(BRANCHES)] for index, _ in places]
    total = T.alloc_local((VECTOR,), T.float32)
    for (row, column), two, three in zip(vectors, earlier, factors, strict=True):
        index, exists = rows.locate(row)
        T.clear(total)
        for values, gate in zip([*two, load_vector(sliding, (0, row), column)], three, strict=True):
            for i in T.unroll(VECTOR):
                total[i] += gate * T.cast(values[i], T.float32)
        if exists:
            for i in T.vectorized(VECTOR):
                out[(*index, column + i)] = total[i]


def gradient_program(dim: int, dtype: str) -> Program:
    (tokens, heads), across = T.dynamic("tokens, heads"), dim // VECTOR

    @T.prim_func
    def nsa_gate_gradient(
        branches: T.Tensor((BRANCHES, tokens, heads, dim), dtype),
        grad_out: T.Tensor((tokens, heads, dim), dtype),
        grad_gates: T.Tensor((tokens, heads, BRANCHES), T.float32),
    ) -> None:
        with T.Kernel(T.ceildiv(tokens * heads, THREADS // across), threads=THREADS) as cta:
            row, column = own_place(cta, across, grad_out)
            gradients = load_vector(grad_out, row, column)
            outputs = [load_vector(branches, (b, *row), column) for b in range(BRANCHES)]
            for branch, output in enumerate(outputs):
                total = dot(output, gradients, across)
                if column == 0:
                    grad_gates[(*row, branch)] = total

    return nsa_gate_gradient


@T.macro
def load_vector(source: Buffer, index: tuple[Expr, ...], column: Expr) -> Buffer:
    vector = T.alloc_local((VECTOR,), source.dtype)
    for i in T.vectorized(VECTOR):
        vector[i] = source[(*index, column + i)]
    return vector


@T.macro
def own_place(cta: Expr, across: int, rows: Buffer) -> tuple[Index, Expr]:
    """Every lane takes part in the shuffles, so those past the end redo the last row."""
    thread, (tokens, heads, _) = T.get_thread_binding(), rows.shape
    own, column = cta * (THREADS // across) + thread // across, thread % across * VECTOR
    row = materialize(T.min(own, tokens * heads - 1))
    token = materialize(T.truncdiv(row, heads))
    return (token, materialize(row - token * heads)), column


@T.macro
def dot(a: Buffer, b: Buffer, lanes: int) -> Expr:
    total = T.alloc_var(T.float32)
    total = 0
    for i in T.unroll(VECTOR):
        total += T.cast(a[i], T.float32) * T.cast(b[i], T.float32)
    sum_over_lanes(total, lanes)
    return total
