"""The gates, from a token's projection `m`:

    pre  = sigmoid(scale[0] * m[:n] + bias[:n]) + eps
    post = post_scale * sigmoid(scale[1] * m[n:2n] + bias[n:2n]) + post_eps
    comb = sinkhorn(softmax(scale[2] * m[2n:] + bias[2n:], as [n, n] by rows) + eps)

One thread does all of a token's rounds. They are a chain of dependent steps, which shuffles between
threads would only make longer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize

# The axis of `comb` along which each of them is summed.
ROWS, COLUMNS = 1, 0


@dataclass(frozen=True)
class Gates:
    """A kernel's arguments for them. It has as many gates as `scale` has values."""

    scale: Buffer
    bias: Buffer
    pre: Buffer
    post: Buffer
    comb: Buffer
    iterations: Expr
    eps: Expr
    post_scale: Expr
    post_eps: Expr


def inverse_rms(squares: Expr, count: Expr, rms_eps: Expr) -> Expr:
    return T.rsqrt(T.fma(squares, 1 / T.cast(count, T.float32), rms_eps))


def sigmoid(logit: Expr) -> Expr:
    return T.fast_rcp(1 + _exp(-logit))


def pre_of(projection: Expr, scale: Expr, bias: Expr, eps: Expr) -> Expr:
    """Kernels work this out twice, for `x` and for the result, and both must get the same bits."""
    return sigmoid(T.fma(projection, scale, bias)) + eps


@T.macro
def in_registers(gates: Gates) -> Gates:
    """With `scale` and `bias` loaded, which a kernel can do while it waits for the projection."""
    scale, bias = (T.alloc_local(each.shape, T.float32) for each in (gates.scale, gates.bias))
    for gate in T.unroll(scale.shape[0]):
        scale[gate] = gates.scale[gate]
    for row in T.unroll(bias.shape[0]):
        bias[row] = gates.bias[row]
    return replace(gates, scale=scale, bias=bias)


@T.macro
def store_gates(gates: Gates, token: Expr, projection: Buffer) -> None:
    scale, bias = gates.scale, gates.bias
    count, streams = int(scale.shape[0]), int(gates.pre.shape[1])
    for i in T.unroll(streams):
        gates.pre[token, i] = pre_of(projection[i], scale[0], bias[i], gates.eps)
    if count > 1:
        for i in T.unroll(streams):
            logit = T.fma(projection[streams + i], scale[1], bias[streams + i])
            gates.post[token, i] = T.fma(sigmoid(logit), gates.post_scale, gates.post_eps)
    if count > 2:
        comb = T.alloc_local((streams, streams), T.float32)
        for i in T.unroll(streams):
            for j in T.unroll(streams):
                row = (2 + i) * streams + j
                comb[i, j] = T.fma(projection[row], scale[2], bias[row])
        softmax_rows(comb)
        sinkhorn(comb, gates.iterations, gates.eps)
        for i in T.unroll(streams):
            for j in T.unroll(streams) if streams % 4 else T.vectorized(streams):
                gates.comb[token, i, j] = comb[i, j]


@T.macro
def softmax_rows(matrix: Buffer) -> None:
    streams = int(matrix.shape[0])
    for i in T.unroll(streams):
        row_max = materialize(_tree(T.max, _line(matrix, ROWS, i)))
        for j in T.unroll(streams):
            matrix[i, j] = _exp(matrix[i, j] - row_max)
    divide_by_sums(matrix, ROWS)


@T.macro
def sinkhorn(matrix: Buffer, iterations: Expr, eps: Expr) -> None:
    """In place, from the softmax on."""
    streams = int(matrix.shape[0])
    for j in T.unroll(streams):
        for i in T.unroll(streams):
            matrix[i, j] += eps
        # With an `eps` of 0, only these first sums can be too small to have a reciprocal.
        total = materialize(line_sum(matrix, COLUMNS, j, eps))
        for i in T.unroll(streams):
            matrix[i, j] = T.call_extern(T.float32, "__fdividef", matrix[i, j], total)
    # Each division is carried out a step late. It then fills the wait for the next reciprocals,
    # and a short call ends with these rounds.
    factors, sums = (T.alloc_local((streams,), T.float32) for _ in range(2))
    for line in T.unroll(streams):
        factors[line] = 1
    for _ in T.serial(iterations - 1):
        for axis in (ROWS, COLUMNS):
            for line in T.unroll(streams):
                sums[line] = eps
                for other in T.unroll(streams):
                    place = (line, other) if axis == ROWS else (other, line)
                    sums[line] = T.fma(matrix[place], factors[other], sums[line])
            _scale(matrix, COLUMNS if axis == ROWS else ROWS, factors)
            for line in T.unroll(streams):
                factors[line] = T.fast_rcp(sums[line])
    _scale(matrix, COLUMNS, factors)


@T.macro
def divide_by_sums(matrix: Buffer, axis: int, eps: Expr = None) -> Buffer:
    """Divide each row, or each column, by its sum plus `eps`. Returns the reciprocals of those."""
    streams = int(matrix.shape[0])
    factors = T.alloc_local((streams,), T.float32)
    for line in T.unroll(streams):
        factors[line] = T.fast_rcp(line_sum(matrix, axis, line, eps))
    _scale(matrix, axis, factors)
    return factors


@T.macro
def _scale(matrix: Buffer, axis: int, factors: Buffer) -> None:
    for i in T.unroll(factors.shape[0]):
        for j in T.unroll(factors.shape[0]):
            matrix[i, j] *= factors[i if axis == ROWS else j]


def line_sum(matrix: Buffer, axis: int, line: Expr, eps: Expr = None) -> Expr:
    return tree_sum(_line(matrix, axis, line) + ([] if eps is None else [eps]))


def tree_sum(terms: Sequence[Expr]) -> Expr:
    """Its chain of dependent additions is shorter than that of a running sum."""
    return _tree(lambda left, right: left + right, terms)


def _exp(value: Expr) -> Expr:
    """Its error is that of one more rounding of the logit, and it takes half the instructions."""
    return T.call_extern(T.float32, "__expf", value)


def _line(matrix: Buffer, axis: int, line: Expr) -> list[Expr]:
    others = range(int(matrix.shape[0]))
    return [matrix[line, other] if axis == ROWS else matrix[other, line] for other in others]


def _tree(combine: Callable[[Expr, Expr], Expr], terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    if not half:
        return terms[0]
    return combine(_tree(combine, terms[:half]), _tree(combine, terms[half:]))
