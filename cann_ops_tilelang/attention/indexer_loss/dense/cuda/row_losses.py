"""One row's loss, and the gradient of its scores, by one warp. Over the keys of the row's window:

    p = masses / sum(masses)        loss        = weight * sum(p * (log p - log_softmax(scores)))
                                    grad_scores = weight * (softmax(scores) - p)

A first pass finds the sums. `grad_scores` is 0 in the rest of the group's tiles, so this is the
only place where a window masks anything. A lane has four keys of each tile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    max_over_lanes,
    sum_over_lanes,
)
from cann_ops_tilelang._cuda.softmax import INFINITY, max_or_zero
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.groups import Group, Windows, window_of
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.plan import TILE_KEYS

_LANE_KEYS = TILE_KEYS // 32
# The tiles that a warp reads at once. An SM has only eight warps to hide the latency with.
_BATCH = 8


@dataclass(frozen=True)
class Strips:
    masses: Buffer
    scores: Buffer
    grad_scores: Buffer


@dataclass(frozen=True)
class Chunk:
    windows: Windows
    row_weights: Buffer  # empty if they are all 1
    losses: Buffer


@T.macro
def compute(strips: Strips, chunk: Chunk, weights: Buffer, group: Group, i: Expr) -> None:
    """For row `i` of the group."""
    row = materialize(group.first_row + i)
    masses, scores = (T.alloc_local((_BATCH * _LANE_KEYS,), T.float32) for _ in range(2))
    read = partial(_read, strips, group, i, window_of(chunk.windows, row), masses, scores)
    weight = materialize(chunk.row_weights[row] if row < chunk.row_weights.shape[0] else 1.0)
    total_mass, row_max, denominator = _sums(read, masses, scores, group.tiles)
    counts = materialize(total_mass != 0 and weight != 0)
    mass_factor, log_denominator = materialize(1 / total_mass), materialize(T.log2(denominator))

    loss, rounded = T.alloc_var(T.float32), T.alloc_local((_LANE_KEYS,), T.bfloat16)
    gradients = T.alloc_local((_LANE_KEYS,), T.float32)
    loss = 0
    for first in T.serial(0, group.tiles, _BATCH):
        read(first)
        for n in T.unroll(_BATCH):
            for j in T.unroll(_LANE_KEYS):
                at = n * _LANE_KEYS + j
                p = masses[at] * mass_factor
                log_predicted = T.fma(scores[at] - row_max, LOG2_E, -log_denominator)
                loss += T.Select(p == 0, 0.0, p * (T.__log2(p) - log_predicted))
                gradients[j] = T.Select(counts, weight * (T.exp2(log_predicted) - p), 0.0)
            for j in T.vectorized(_LANE_KEYS):
                rounded[j] = gradients[j]
            if first + n < group.tiles:
                for j in T.vectorized(_LANE_KEYS):
                    key = lane_index() * _LANE_KEYS + j
                    strips.grad_scores[group.strip(first + n, i), key] = rounded[j]
    sum_over_lanes(loss, 32)
    if lane_index() == 0 and row < chunk.losses.shape[0]:
        chunk.losses[row] = T.Select(counts, weight * loss / LOG2_E, 0.0)
    if not counts:  # Its weights may then be NaN, which a gradient of 0 would not cancel.
        for head in T.serial(lane_index(), weights.shape[1], 32):
            weights[group.index, head, i] = 0


@T.macro
def _sums(
    read: Callable[[Expr], None], masses: Buffer, scores: Buffer, tiles: Expr
) -> tuple[Expr, Expr, Expr]:
    """The row's whole mass, its highest score, and its softmax's denominator relative to that."""
    total_mass, own_max, new_max, denominator = (T.alloc_var(T.float32) for _ in range(4))
    total_mass = 0
    own_max = -INFINITY
    denominator = 0
    for first in T.serial(0, tiles, _BATCH):
        read(first)
        new_max = own_max
        for at in T.unroll(scores.shape[0]):
            new_max = T.max(new_max, scores[at])
        origin = materialize(max_or_zero(new_max))
        denominator *= T.exp2((own_max - origin) * LOG2_E)
        own_max = new_max
        batch_mass, batch_sum = T.alloc_var(T.float32), T.alloc_var(T.float32)
        batch_mass = 0
        batch_sum = 0
        for at in T.unroll(scores.shape[0]):
            batch_mass += masses[at]
            batch_sum += T.exp2((scores[at] - origin) * LOG2_E)
        total_mass += batch_mass
        denominator += batch_sum
    new_max = own_max
    max_over_lanes(new_max, 32)
    denominator *= T.exp2((own_max - max_or_zero(new_max)) * LOG2_E)
    sum_over_lanes(denominator, 32)
    sum_over_lanes(total_mass, 32)
    return total_mass, new_max, denominator


@T.macro
def _read(
    strips: Strips,
    group: Group,
    i: Expr,
    window: tuple[Expr, Expr],
    masses: Buffer,
    scores: Buffer,
    first: Expr,
) -> None:
    """A batch of tiles from the `first` on. A key outside the window gets 0 and -inf."""
    own = lane_index() * _LANE_KEYS
    for n in T.unroll(_BATCH):
        strip = materialize(group.strip(T.min(first + n, group.tiles - 1), i))
        for j in T.vectorized(_LANE_KEYS):
            masses[n * _LANE_KEYS + j] = strips.masses[strip, own + j]
        for j in T.vectorized(_LANE_KEYS):
            scores[n * _LANE_KEYS + j] = strips.scores[strip, own + j]
    low, high = (materialize(bound - group.first_key(first) - own) for bound in window)
    if low > 0 or high < (_BATCH - 1) * TILE_KEYS + _LANE_KEYS:
        for n in T.unroll(_BATCH):
            for j in T.unroll(_LANE_KEYS):
                sees = low <= n * TILE_KEYS + j and n * TILE_KEYS + j < high
                masses[n * _LANE_KEYS + j] = T.Select(sees, masses[n * _LANE_KEYS + j], 0.0)
                scores[n * _LANE_KEYS + j] = T.Select(sees, scores[n * _LANE_KEYS + j], -INFINITY)
