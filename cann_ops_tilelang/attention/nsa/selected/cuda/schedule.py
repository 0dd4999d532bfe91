"""What `"auto"` runs: the schedule that a model of each one's time, fitted on an H100, favours.

It sees only shapes, so it takes sequences to be equally long and blocks to be chosen at random,
which is the worst case for the query-major kernels. Times are in microseconds.
"""

import bisect
import statistics

from cann_ops_tilelang.attention.nsa.cuda.shapes import TILE
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Shape, forward_rows

# Blocks that neighbouring tokens share by construction: the first, their own and the one before.
_SHARED_BLOCKS = 3
_SAMPLES = 16
_POSITION_GRAIN = 256

# The GPU's time for one step of a query-major CTA, by its rows, and how long the CTA itself takes.
_FORWARD_STEP = {TILE: 0.0043, 2 * TILE: 0.0069}
_BACKWARD_STEP = 0.004
_STEP_LATENCY = 0.7
# Steps take this much longer once a head's keys and values outgrow one half of L2.
_L2_BYTES, _L2_MISSES = 25 * 2**20, 1.1
# What a query-major CTA's start and end are worth, in steps.
_CTA_STEPS = 3
# The time of a key-major step, with the combining of its rows, and that of the further launches.
_KEY_MAJOR_FORWARD, _KEY_MAJOR_BACKWARD = 0.0148, 0.0116
_KEY_MAJOR_LAUNCHES = 40


def first_key_major_position(shape: Shape) -> int | None:
    """The position from which the forward pass is key-major, or None if it never is.

    Early tokens have few blocks to choose from, so neighbours share most of them.
    """
    heads, length = shape.heads, shape.key_rows // shape.sequences
    rows = forward_rows(heads.group)
    tile = _tile_tokens(shape, rows)
    step = _FORWARD_STEP[rows] * (_L2_MISSES if 4 * length * heads.dim > _L2_BYTES else 1)
    step = max(step, _STEP_LATENCY * tile / (heads.kv * shape.tokens))

    def saving(position: float) -> float:
        """The time that the key-major schedule saves on one token."""
        query_major = step * heads.kv / tile * (_union(shape, position, tile) + _CTA_STEPS)
        return query_major - _KEY_MAJOR_FORWARD * heads.query / TILE * _union(shape, position, 1)

    starts = range(0, shape.key_rows, _POSITION_GRAIN)
    first = bisect.bisect(starts, False, key=lambda start: saving(start + _POSITION_GRAIN) > 0)
    savings = statistics.fmean(max(saving(position), 0) for position in _positions(shape))
    # Each list costs about one more step, for its keys and its last, partly empty one.
    lists = heads.kv * shape.sequences * _mean_union(shape, shape.tokens / shape.sequences)
    pays = shape.tokens * savings > _KEY_MAJOR_FORWARD * lists + _KEY_MAJOR_LAUNCHES
    return min(first, len(starts) - 1) * _POSITION_GRAIN if pays else None


def prefers_key_major_backward(shape: Shape) -> bool:
    tile = _tile_tokens(shape, TILE)
    query_major = _BACKWARD_STEP / tile * (_mean_union(shape, tile) + _CTA_STEPS)
    return _KEY_MAJOR_BACKWARD * shape.heads.group / TILE * _mean_union(shape, 1) < query_major


def _tile_tokens(shape: Shape, rows: int) -> float:
    return min(rows // shape.heads.group, shape.tokens / shape.sequences)


def _positions(shape: Shape) -> list[float]:
    length, queries = shape.key_rows / shape.sequences, shape.tokens / shape.sequences
    return [max(length - queries * (i + 0.5) / _SAMPLES, 0) for i in range(_SAMPLES)]


def _mean_union(shape: Shape, tokens: float) -> float:
    return statistics.fmean(_union(shape, position, tokens) for position in _positions(shape))


def _union(shape: Shape, position: float, tokens: float) -> float:
    """How many different tiles that many tokens are expected to list."""
    visible, topk = position / shape.blocks.size + 0.5, shape.blocks.topk
    if visible <= topk:
        return shape.blocks.tiles_per_block * visible
    shared = min(_SHARED_BLOCKS, topk - 1)
    missed = ((visible - topk) / (visible - shared)) ** tokens
    return shape.blocks.tiles_per_block * (visible - (visible - shared) * missed)
