"""What the gradient kernels need to know of a row, and the kernels that work it out.

With `P = sign * exp2((score - origin) * scale - lse)`, a row adds `P * grad_out` to a value's
gradient, and the score's is `P * (grad_out . value - delta)`. `P` includes the gate, so all
branches read one `grad_out`. A key that the selected and the sliding branch both see has one `P`
and one `delta` for the two, so the window's kernels serve both at no cost.
"""

import math
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, SELECTED, SLIDING, STATISTICS
from cann_ops_tilelang.attention.nsa.cuda import row_statistics
from cann_ops_tilelang.attention.nsa.cuda.gates import THREADS, dot, load_vector, own_place
from cann_ops_tilelang.attention.nsa.cuda.plan import BOTH, TERMS

ORIGIN, SIGN, LSE, DELTA = range(TERMS)

_EXPONENT_BITS = 0x7F800000
_LEAST_NORMAL = 2.0**-126


def boost(dtype: str) -> float:
    """`P` is this much too large, so that FP16 holds a small gate's. Without it, `P` is below 4."""
    return 2.0**13 if dtype == "float16" else 1.0


@dataclass(frozen=True)
class _Branch:
    origin: Expr
    lse: Expr
    gate: Expr
    delta: Expr


def plain_program(dim: int, dtype: str) -> Program:
    """For one branch, with no gate, and the query heads from `first_head` on.

    The log-sum-exp's gradient adds `P * grad_lse` to a score's, so it comes off the delta.
    """
    (tokens, heads, term_heads), across = T.dynamic("tokens, heads, term_heads"), dim // VECTOR

    @T.prim_func
    def nsa_row_terms(
        out: T.Tensor((tokens, heads, dim), dtype),
        grad_out: T.Tensor((tokens, heads, dim), dtype),
        statistics: T.Tensor((tokens, heads, STATISTICS), T.float32),
        grad_statistics: T.Tensor((tokens, heads, STATISTICS), T.float32),
        has_grad_statistics: T.int32,
        terms: T.Tensor((tokens, term_heads, TERMS), T.float32),
        first_head: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(tokens * term_heads, THREADS // across), threads=THREADS) as cta:
            place, column = own_place(cta, across, terms)
            row = place[0], first_head + place[1]
            origin, lse = row_statistics.load(statistics, row, True, 0.0)
            vectors = [load_vector(each, row, column) for each in (out, grad_out)]
            delta = dot(*vectors, across)
            if column == 0:
                counts = (has_grad_statistics != 0) & (lse > -INFINITY)
                _, grad_lse = row_statistics.load(grad_statistics, row, counts, 0.0)
                own = materialize(delta - grad_lse * LOG2_E)
                _store(terms, place, _Branch(origin, lse, T.float32(1), own), dtype)

    return nsa_row_terms


def gated_program(dim: int, dtype: str) -> Program:
    """For each branch, and for `BOTH`. A gate's gradient is also its branch's delta.

    In FP16 the other kernels read `scaled_grad_out`, which takes over the size of a row's gates.
    """
    tokens, heads = T.dynamic("tokens, heads")
    scales = dtype == "float16"
    across = dim // VECTOR if scales else 1

    @T.prim_func
    def nsa_gated_row_terms(
        statistics: T.Tensor((BRANCHES, tokens, heads, STATISTICS), T.float32),
        gates: T.Tensor((tokens, heads, BRANCHES), T.float32),
        grad_gates: T.Tensor((tokens, heads, BRANCHES), T.float32),
        scale: T.float32,
        terms: T.Tensor((BOTH + 1, tokens, heads, TERMS), T.float32),
        grad_out: T.Tensor((tokens, heads, dim), dtype),
        scaled_grad_out: T.Tensor((tokens, heads, dim), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(tokens * heads, THREADS // across), threads=THREADS) as cta:
            row, column = own_place(cta, across, grad_out)
            pairs = [row_statistics.load(statistics, (b, *row), True, 0.0) for b in range(BRANCHES)]
            factors = [materialize(gates[(*row, b)]) for b in range(BRANCHES)]
            deltas = [materialize(grad_gates[(*row, b)]) for b in range(BRANCHES)]
            size = materialize(_size_of(*factors)) if scales else 1.0
            if scales:
                gradients = load_vector(grad_out, row, column)
                for i in T.vectorized(VECTOR):
                    scaled_grad_out[(*row, column + i)] = size * T.cast(gradients[i], T.float32)
            three = [
                _Branch(origin, lse, gate / size, delta * size)
                for (origin, lse), gate, delta in zip(pairs, factors, deltas, strict=True)
            ]
            if column == 0:
                both = _join(three[SELECTED], three[SLIDING], scale * LOG2_E)
                for kind, branch in enumerate([*three, both]):
                    _store(terms, (kind, *row), branch, dtype)

    return nsa_gated_row_terms


@T.macro
def load(terms: Buffer, index: Index, exists: Expr) -> Buffer:
    """A row that does not exist has zeros."""
    held = T.alloc_local((TERMS,), T.float32)
    for i in T.vectorized(TERMS):
        held[i] = 0
    if exists:
        for i in T.vectorized(TERMS):
            held[i] = terms[(*index, i)]
    return held


@T.macro
def _store(terms: Buffer, index: Index, branch: _Branch, dtype: str) -> None:
    held = T.alloc_local((TERMS,), T.float32)
    held[ORIGIN] = branch.origin
    held[SIGN] = T.Select(branch.gate < 0, -1.0, 1.0)
    held[LSE] = branch.lse - (T.log2(T.abs(branch.gate)) + math.log2(boost(dtype)))
    held[DELTA] = branch.delta / boost(dtype)
    for i in T.vectorized(TERMS):
        terms[(*index, i)] = held[i]


@T.macro
def _join(a: _Branch, b: _Branch, scale: Expr) -> _Branch:
    """Probabilities are counted as in the branch where they are larger, so nothing overflows."""
    excess = materialize((a.origin - b.origin) * scale + (a.lse - b.lse))
    of_a = materialize(a.gate * T.exp2(T.min(-excess, 0.0)))
    of_b = materialize(b.gate * T.exp2(T.min(excess, 0.0)))
    # Gates that cancel leave the scores a gradient, which `delta` needs some gate to carry.
    least = materialize(T.max(T.abs(of_a) * 2.0**-24, _LEAST_NORMAL))
    gate = materialize(T.Select(T.abs(of_a + of_b) < least, least, of_a + of_b))
    return _Branch(
        T.Select(excess < 0, a.origin, b.origin),
        T.Select(excess < 0, a.lse, b.lse),
        gate,
        (of_a * a.delta + of_b * b.delta) / gate,
    )


def _size_of(a: Expr, b: Expr, c: Expr) -> Expr:
    """The largest magnitude, rounded down to a power of two."""
    largest = T.max(T.max(T.abs(a), T.abs(b)), T.max(T.abs(c), _LEAST_NORMAL))
    return T.reinterpret(T.reinterpret(largest, T.int32) & _EXPONENT_BITS, T.float32)
