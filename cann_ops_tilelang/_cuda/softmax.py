"""The softmax of an accumulator's rows, a tile of keys at a time, in base 2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, max_over_lanes, pinned, sum_over_lanes
from cann_ops_tilelang._cuda.tiles import HALVES, own, own_column

LOG2_E = math.log2(math.e)
INFINITY = T.float32(math.inf)

# For each of a thread's two rows: the first column that it sees, and the one after the last.
Visible = Sequence[tuple[Expr, Expr]]

# A row's shift may trail its maximum by this much, so that most tiles rescale nothing.
# Probabilities then reach 2**8, which FP16 holds.
_SLACK = 8.0


@dataclass(frozen=True)
class Softmax:
    """A thread's two rows. `scale` is positive, and includes `LOG2_E`."""

    scale: Expr
    shift: Buffer
    partial_sum: Buffer  # over this thread's columns
    decay: Buffer


@T.macro
def fast_exponentials() -> None:
    """Flush subnormal FP32 values in this kernel, which makes `exp2` a single instruction."""
    T.annotate_compile_flags(["-ftz=true"])


@T.macro
def start(scale: Expr) -> Softmax:
    shift, partial_sum = T.alloc_local((2,), T.float32), T.alloc_local((2,), T.float32)
    for half in HALVES:
        shift[half] = -INFINITY
        partial_sum[half] = 0
    return Softmax(scale, shift, partial_sum, T.alloc_local((2,), T.float32))


@T.macro
def mask_edges(scores: Buffer, visible: Visible) -> None:
    """Hide columns from the rows that see part of a tile. Those that see none may be left."""
    columns = int(scores.shape[1])
    partly = [(low < high) & ((low > 0) | (high < columns)) for low, high in visible]
    if T.any_sync(partly[0] | partly[1]) != 0:
        for half in HALVES:
            low, high = (pinned(bound - own_column(0)) for bound in visible[half])
            for octet in T.unroll(columns // 8):
                for i in T.unroll(2):
                    if (8 * octet + i < low) | (8 * octet + i >= high):
                        scores[own(half, octet, i)] = -INFINITY


@T.macro
def update(softmax: Softmax, scores: Buffer, visible: Visible) -> None:
    """Turn scores into unnormalised probabilities."""
    octets = int(scores.shape[1]) // 8
    peak = T.alloc_local((2,), T.float32)
    mask_edges(scores, visible)
    sees = [low < high for low, high in visible]
    for half in HALVES:
        peak[half] = -INFINITY
        for octet in T.unroll(octets):
            for i in T.unroll(2):
                peak[half] = T.max(peak[half], scores[own(half, octet, i)])
        max_over_lanes(peak[half], 4)
        peak[half] = T.Select(sees[half], peak[half] * softmax.scale, -INFINITY)
        rises = peak[half] > softmax.shift[half] + _SLACK
        softmax.decay[half] = T.Select(rises, T.exp2(softmax.shift[half] - peak[half]), 1.0)
        softmax.shift[half] = T.Select(rises, peak[half], softmax.shift[half])
        shift = T.Select(sees[half], softmax.shift[half], INFINITY)
        exponentiate(scores, half, softmax.scale, shift)
        softmax.partial_sum[half] *= softmax.decay[half]
        for octet in T.unroll(octets):
            for i in T.unroll(2):
                softmax.partial_sum[half] += scores[own(half, octet, i)]


@T.macro
def rescale(softmax: Softmax, out: Buffer) -> None:
    """Bring the sum of the earlier tiles' values to the shift of the last `update`."""
    if T.any_sync((softmax.decay[0] != 1) | (softmax.decay[1] != 1)) != 0:
        for half in HALVES:
            for octet in T.unroll(out.shape[1] // 8):
                for i in T.unroll(2):
                    out[own(half, octet, i)] *= softmax.decay[half]


@T.macro
def exponentiate(scores: Buffer, half: int, scale: Expr, shift: Expr) -> None:
    offset = pinned(-shift)
    for octet in T.unroll(scores.shape[1] // 8):
        for i in T.unroll(2):
            score = scores[own(half, octet, i)]
            scores[own(half, octet, i)] = T.exp2(T.fma(score, scale, offset))


@T.macro
def finish(softmax: Softmax, half: int) -> tuple[Expr, Expr]:
    """A row's normalising factor and base-2 log-sum-exp: 0 and -inf if it saw no key."""
    total = T.alloc_var(T.float32)
    total = softmax.partial_sum[half]
    sum_over_lanes(total, 4)
    return T.Select(total == 0, 0.0, 1 / total), softmax.shift[half] + T.__log2(total)
