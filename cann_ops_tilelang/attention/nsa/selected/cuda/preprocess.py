"""Writes the row constants of `selected_attention`'s backward pass, which has no gate.

    delta = grad_out . out - grad_lse * log2(e)

The gradient of the base-2 log-sum-exp adds `P * grad_lse * log2(e)` to that of a score, which is
why it comes off `delta`. The origin and the log-sum-exp are those of the statistics.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR
from cann_ops_tilelang._cuda.primitives import materialize
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import row_statistics
from cann_ops_tilelang.attention.nsa.cuda.row_constants import BranchRow, store_constants
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS
from cann_ops_tilelang.attention.nsa.cuda.vectors import THREADS, dot, load_vector, own_vector


def preprocess_program(dim: int, dtype: str) -> Program:
    """`row_constants` is for some of the query heads, from `first_head` on."""
    tokens, heads, constant_heads = T.dynamic("tokens, heads, constant_heads")
    across = dim // VECTOR

    @T.prim_func
    def nsa_preprocess(
        out: T.Tensor((tokens, heads, dim), dtype),
        grad_out: T.Tensor((tokens, heads, dim), dtype),
        statistics: T.Tensor((tokens, heads, STATISTICS), T.float32),
        grad_statistics: T.Tensor((tokens, heads, STATISTICS), T.float32),
        has_grad_statistics: T.int32,
        row_constants: T.Tensor((tokens, constant_heads, ROW_CONSTANTS), T.float32),
        first_head: T.int32,
    ) -> None:
        with T.Kernel(
            T.ceildiv(tokens * constant_heads, THREADS // across), threads=THREADS
        ) as cta:
            index, column = own_vector(cta, across, row_constants)
            row = index[0], first_head + index[1]
            origin, lse = row_statistics.load(statistics, row, True, 0.0)
            vectors = [load_vector(each, row, column) for each in (out, grad_out)]
            delta = dot(*vectors, across)
            if column == 0:
                has_grad = (has_grad_statistics != 0) & (lse > -INFINITY)
                _, grad_lse = row_statistics.load(grad_statistics, row, has_grad, 0.0)
                adjusted = materialize(delta - grad_lse * LOG2_E)
                store_constants(
                    row_constants, index, BranchRow(origin, lse, T.float32(1), adjusted), dtype
                )

    return nsa_preprocess
