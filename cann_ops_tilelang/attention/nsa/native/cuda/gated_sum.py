"""The gated sum of the branches."""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, materialize
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, COMPRESSED, SELECTED
from cann_ops_tilelang.attention.nsa.cuda.query_tiles import QueryRows
from cann_ops_tilelang.attention.nsa.cuda.vectors import load_vector


@T.macro
def store_gated_sum(
    sliding: Buffer, rows: QueryRows, branches: Buffer, gates: Buffer, out: Buffer
) -> None:
    """The epilogue of the sliding branch, whose own rows are still in shared memory."""
    vectors = tiles.stored_vectors(rows.heads.dim)
    # All loads come first, so that they overlap. Rows past the end repeat the last row.
    last = materialize(rows.queries.tokens * rows.heads.group - 1)
    located = [(rows.locate(T.min(row, last))[0], column) for row, column in vectors]
    earlier = [
        [load_vector(branches, (branch, *index), column) for branch in (COMPRESSED, SELECTED)]
        for index, column in located
    ]
    factors = [[materialize(gates[(*index, b)]) for b in range(BRANCHES)] for index, _ in located]
    total = T.alloc_local((VECTOR,), T.float32)
    for (row, column), others, row_gates in zip(vectors, earlier, factors, strict=True):
        index, exists = rows.locate(row)
        T.clear(total)
        for values, gate in zip(
            [*others, load_vector(sliding, (0, row), column)], row_gates, strict=True
        ):
            for i in T.unroll(VECTOR):
                total[i] += gate * T.cast(values[i], T.float32)
        if exists:
            for i in T.vectorized(VECTOR):
                out[(*index, column + i)] = total[i]
