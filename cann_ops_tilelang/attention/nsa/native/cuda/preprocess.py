"""Writes the row constants of the backward pass: for each branch, and for `BOTH`.

    delta[b] = grad_out . branches[b] = grad_gates[b]

A key that the selected and the sliding branch both see has the same score in the two. Their
probabilities for it then differ by a factor that depends only on the row. So one set of constants
stands for both, and the sliding branch's kernels serve the two at the cost of one:

    P[BOTH]     = P[SELECTED] + P[SLIDING]                     each with its gate
    delta[BOTH] = (P[SELECTED] * delta[SELECTED] + P[SLIDING] * delta[SLIDING]) / P[BOTH]
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR
from cann_ops_tilelang._cuda.primitives import Expr, materialize
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, SELECTED, SLIDING, STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import row_statistics
from cann_ops_tilelang.attention.nsa.cuda.row_constants import BranchRow, store_constants
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS
from cann_ops_tilelang.attention.nsa.cuda.vectors import THREADS, load_vector, own_vector
from cann_ops_tilelang.attention.nsa.native.cuda.plan import BOTH

_EXPONENT_BITS = 0x7F800000
_LEAST_NORMAL = 2.0**-126


def gated_preprocess_program(dim: int, dtype: str) -> Program:
    """In FP16, a row's gates are divided by their magnitude, so that `P` stays in range.

    `scaled_grad_out` is then `grad_out` times that magnitude, and the other kernels read it
    instead. In BF16 it is not written.
    """
    tokens, heads = T.dynamic("tokens, heads")
    scales = dtype == "float16"
    across = dim // VECTOR if scales else 1

    @T.prim_func
    def nsa_gated_preprocess(
        statistics: T.Tensor((BRANCHES, tokens, heads, STATISTICS), T.float32),
        gates: T.Tensor((tokens, heads, BRANCHES), T.float32),
        grad_gates: T.Tensor((tokens, heads, BRANCHES), T.float32),
        scale: T.float32,
        row_constants: T.Tensor((BOTH + 1, tokens, heads, ROW_CONSTANTS), T.float32),
        grad_out: T.Tensor((tokens, heads, dim), dtype),
        scaled_grad_out: T.Tensor((tokens, heads, dim), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(tokens * heads, THREADS // across), threads=THREADS) as cta:
            row, column = own_vector(cta, across, grad_out)
            pairs = [row_statistics.load(statistics, (b, *row), True, 0.0) for b in range(BRANCHES)]
            factors = [materialize(gates[(*row, b)]) for b in range(BRANCHES)]
            deltas = [materialize(grad_gates[(*row, b)]) for b in range(BRANCHES)]
            magnitude = materialize(_magnitude_of(*factors)) if scales else 1.0
            if scales:
                gradients = load_vector(grad_out, row, column)
                for i in T.vectorized(VECTOR):
                    scaled_grad_out[(*row, column + i)] = magnitude * T.cast(
                        gradients[i], T.float32
                    )
            branches = [
                BranchRow(origin, lse, gate / magnitude, delta * magnitude)
                for (origin, lse), gate, delta in zip(pairs, factors, deltas, strict=True)
            ]
            if column == 0:
                both = _join(branches[SELECTED], branches[SLIDING], scale * LOG2_E)
                for plane, branch in enumerate([*branches, both]):
                    store_constants(row_constants, (plane, *row), branch, dtype)

    return nsa_gated_preprocess


@T.macro
def _join(a: BranchRow, b: BranchRow, scale: Expr) -> BranchRow:
    """The row of `BOTH`.

    It takes the statistics of the branch with the larger probabilities, so that nothing overflows.
    """
    excess = materialize((a.origin - b.origin) * scale + (a.lse - b.lse))
    of_a = materialize(a.gate * T.exp2(T.min(-excess, 0.0)))
    of_b = materialize(b.gate * T.exp2(T.min(excess, 0.0)))
    # If the gates cancel, the scores still have a gradient, through `P * delta`. So the joint gate
    # is kept away from zero.
    least = materialize(T.max(T.abs(of_a) * 2.0**-24, _LEAST_NORMAL))
    gate = materialize(T.Select(T.abs(of_a + of_b) < least, least, of_a + of_b))
    return BranchRow(
        T.Select(excess < 0, a.origin, b.origin),
        T.Select(excess < 0, a.lse, b.lse),
        gate,
        (of_a * a.delta + of_b * b.delta) / gate,
    )


def _magnitude_of(a: Expr, b: Expr, c: Expr) -> Expr:
    """The largest magnitude, rounded down to a power of two."""
    largest = T.max(T.max(T.abs(a), T.abs(b)), T.max(T.abs(c), _LEAST_NORMAL))
    return T.reinterpret(T.reinterpret(largest, T.int32) & _EXPONENT_BITS, T.float32)
