"""The softmax of an accumulator's rows, a tile of keys at a time, in base 2.

A probability is `exp2((score - origin) * scale - lse)`. For nearly all rows the *origin* is 0, so a
kernel that is given the two needs one FMA. But FP32 can't hold a large logit closely enough to
subtract it after scaling, so a row that has one counts its scores from an origin at its maximum.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    max_over_lanes,
    sum_over_lanes,
)
from cann_ops_tilelang._cuda.tiles import HALVES, own, own_column

INFINITY = T.float32(math.inf)

# For each of a thread's two rows: the first column that it sees, and the one after the last.
Visible = Sequence[tuple[Expr, Expr]]

# A row's maximum may trail its largest logit by this much, so that most tiles rescale nothing.
# Probabilities then reach 2**8, which FP16 holds.
_SLACK = 8.0
# Up to here, rounding a logit moves a probability by under a tenth of FP16's own rounding.
_LARGE_LOGIT = 1024.0


@dataclass(frozen=True)
class Softmax:
    """A thread's two rows. `scale` is positive, and includes `LOG2_E`."""

    scale: Expr
    row_max: Buffer  # a score, not yet scaled
    partial_sum: Buffer  # over this thread's columns
    adjusted: Buffer  # whether the last tile may have raised a maximum in this warp
    rescale: Buffer  # if so, the factor by which earlier sums shrink

    def is_large(self, half: int) -> Expr:
        return T.abs(self.row_max[half] * self.scale) > _LARGE_LOGIT

    def origin(self, half: int) -> Expr:
        return T.Select(self.is_large(half), self.row_max[half], 0.0)

    def shift(self, half: int) -> Expr:
        """The maximum's logit, counted from the origin."""
        return T.Select(self.is_large(half), 0.0, self.row_max[half] * self.scale)

    def rise(self, half: int, score: Expr) -> Expr:
        return (score - self.row_max[half]) * self.scale


@dataclass(frozen=True)
class Row:
    """A finished row. One that saw no key has 0, 0 and -inf."""

    factor: Expr  # normalises its probabilities
    origin: Expr
    lse: Expr


@T.macro
def fast_exponentials() -> None:
    """Flush subnormal FP32 values in this kernel, which makes `exp2` a single instruction."""
    T.annotate_compile_flags(["-ftz=true"])


@T.macro
def start(scale: Expr) -> Softmax:
    row_max, partial_sum = T.alloc_local((2,), T.float32), T.alloc_local((2,), T.float32)
    adjusted, rescale = T.alloc_local((1,), T.int32), T.alloc_local((2,), T.float32)
    for half in HALVES:
        row_max[half] = -INFINITY
        partial_sum[half] = 0
    return Softmax(scale, row_max, partial_sum, adjusted, rescale)


def max_or_zero(maximum: Expr) -> Expr:
    """A row that has seen no key has the maximum -inf, and subtracting that would give NaN."""
    return T.Select(maximum == -INFINITY, 0.0, maximum)


def capped(score: Expr, scale: Expr | None) -> Expr:
    """A softcap, if it has a scale, less its outer factor.

    The GPU's own tanh has 11 good bits, so under a cap of 50 it would move a probability by 2%.
    """
    return score if scale is None else T.tanh(score * scale)


@T.macro
def mask_edges(scores: Buffer, visible: Visible, every_row: bool = False) -> None:
    """Hide columns from the rows that see part of a tile.

    Those that see none get probabilities of 0 in any case, unless their scores are NaN or infinite.
    They may be left, or hidden as well with `every_row`.
    """
    columns = int(scores.shape[1])
    partly = [((low < high) | every_row) & ((low > 0) | (high < columns)) for low, high in visible]
    if T.any_sync(partly[0] | partly[1]) != 0:
        for half in HALVES:
            low, high = (materialize(bound - own_column(0)) for bound in visible[half])
            for octet in T.unroll(columns // 8):
                for i in T.unroll(2):
                    if (8 * octet + i < low) | (8 * octet + i >= high):
                        scores[own(half, octet, i)] = -INFINITY


@T.macro
def update(softmax: Softmax, scores: Buffer, visible: Visible, every_row: bool = False) -> None:
    """Turn scores into unnormalised probabilities.

    It has no branch, so one row's exponentials overlap the search for the other's maximum.
    """
    mask_edges(scores, visible, every_row)
    for half, (low, high) in enumerate(visible):
        raise_row_max(softmax, half, _own_maximum(scores, half), low < high)
        subtract_from_row(scores, half, T.Select(low < high, softmax.row_max[half], INFINITY))
        for octet in T.unroll(scores.shape[1] // 8):
            for i in T.unroll(2):
                scores[own(half, octet, i)] = T.exp2(scores[own(half, octet, i)] * softmax.scale)
        _add_up(softmax, scores, half)
    softmax.adjusted[0] = T.any_sync((softmax.rescale[0] != 1) | (softmax.rescale[1] != 1))


@T.macro
def update_lazily(
    softmax: Softmax, scores: Buffer, visible: Visible, every_row: bool = False
) -> None:
    """`update` with an instruction less for each score, and a vote that skips all rare work.

    That is the faster over a band, or at 128 keys a tile, with another warpgroup's GEMMs to hide
    behind. It is the slower over NSA's lists of blocks.
    """
    mask_edges(scores, visible, every_row)
    sees = [low < high for low, high in visible]
    highest = [_own_maximum(scores, half) for half in HALVES]
    needs = [
        sees[half] & (would_rise(softmax, half, highest[half]) | softmax.is_large(half))
        for half in HALVES
    ]
    softmax.adjusted[0] = T.any_sync(needs[0] | needs[1])
    if softmax.adjusted[0] != 0:
        for half in HALVES:
            raise_row_max(softmax, half, highest[half], sees[half])
            subtract_from_row(scores, half, T.Select(sees[half], softmax.origin(half), 0.0))
    for half in HALVES:
        exponentiate(
            scores, half, softmax.scale, T.Select(sees[half], softmax.shift(half), INFINITY)
        )
        _add_up(softmax, scores, half)


@T.macro
def _own_maximum(scores: Buffer, half: int) -> Expr:
    highest = T.alloc_var(T.float32)
    highest = -INFINITY
    for octet in T.unroll(scores.shape[1] // 8):
        for i in T.unroll(2):
            highest = T.max(highest, scores[own(half, octet, i)])
    return highest


def would_rise(softmax: Softmax, half: int, score: Expr) -> Expr:
    return softmax.rise(half, score) > _SLACK


@T.macro
def raise_row_max(softmax: Softmax, half: int, own_maximum: Expr, sees: Expr) -> None:
    highest = T.alloc_var(T.float32)
    highest = own_maximum
    max_over_lanes(highest, 4)
    rise = materialize(softmax.rise(half, highest))
    rises = sees & (rise > _SLACK)
    softmax.row_max[half] = T.Select(rises, highest, softmax.row_max[half])
    softmax.rescale[half] = T.Select(rises, T.exp2(-rise), 1.0)
    softmax.partial_sum[half] *= softmax.rescale[half]


@T.macro
def _add_up(softmax: Softmax, probabilities: Buffer, half: int) -> None:
    for octet in T.unroll(probabilities.shape[1] // 8):
        for i in T.unroll(2):
            softmax.partial_sum[half] += probabilities[own(half, octet, i)]


@T.macro
def rescale_output(softmax: Softmax, out: Buffer) -> None:
    """Bring the sum of the earlier tiles' values to the maxima that the last tile left."""
    if softmax.adjusted[0] != 0:
        for half in HALVES:
            for octet in T.unroll(out.shape[1] // 8):
                for i in T.unroll(2):
                    out[own(half, octet, i)] *= softmax.rescale[half]


@T.macro
def exponentiate(scores: Buffer, half: int, scale: Expr, shift: Expr) -> None:
    offset = materialize(-shift)
    for octet in T.unroll(scores.shape[1] // 8):
        for i in T.unroll(2):
            score = scores[own(half, octet, i)]
            scores[own(half, octet, i)] = T.exp2(T.fma(score, scale, offset))


@T.macro
def subtract_from_row(scores: Buffer, half: int, score: Expr) -> None:
    amount = materialize(score)
    for octet in T.unroll(scores.shape[1] // 8):
        for i in T.unroll(2):
            scores[own(half, octet, i)] -= amount


@T.macro
def subtract_from_columns(scores: Buffer, origin_of: Callable[[Expr], Expr]) -> None:
    """For transposed scores, in which a query is a column."""
    for octet in T.unroll(scores.shape[1] // 8):
        for i in T.unroll(2):
            for half in HALVES:
                scores[own(half, octet, i)] -= origin_of(own_column(octet, i))


@T.macro
def finish(softmax: Softmax, half: int) -> Row:
    total = T.alloc_var(T.float32)
    total = softmax.partial_sum[half]
    sum_over_lanes(total, 4)
    factor, origin = (T.Select(total == 0, 0.0, each) for each in (1 / total, softmax.origin(half)))
    return Row(factor, origin, softmax.shift(half) + T.__log2(total))
