"""What `"auto"` runs: the schedule that a model of each one's time, fitted on an H100, favours.

It sees only shapes, so it takes sequences to be equally long and blocks to be chosen at random,
which is the worst case for the query-major kernels. Times are in microseconds.
"""

import statistics

from cann_ops_tilelang.attention.nsa.cuda.plan import TILE, Shape, forward_rows

# Blocks that neighbouring tokens share by construction: the first, their own and the one before.
_SHARED_BLOCKS = 3
_SAMPLES = 16

# The GPU's time for one step of a query-major CTA, by its rows, and how long the CTA itself takes.
_FORWARD_STEP = {TILE: 0.0043, 2 * TILE: 0.0069}
_BACKWARD_STEP = 0.004
_STEP_LATENCY = 0.7
# Steps take this much longer once a head's keys and values outgrow one half of L2.
_L2_BYTES, _L2_MISSES = 25 * 2**20, 1.1
# What a query-major CTA's start and end are worth, in steps.
_CTA_STEPS = 3
# What a key-major step adds, its merge included, and what the further launches do.
_KEY_MAJOR_FORWARD, _KEY_MAJOR_BACKWARD = 0.0148, 0.0116
_KEY_MAJOR_LAUNCHES = 40


def prefers_key_major(shape: Shape, *, backward: bool) -> bool:
    heads, blocks = shape.heads, shape.blocks
    length, queries = shape.key_rows / shape.sequences, shape.tokens / shape.sequences
    positions = (max(length - queries * (i + 0.5) / _SAMPLES, 0) for i in range(_SAMPLES))
    visible = [position / blocks.size + 0.5 for position in positions]

    def union(tokens: float) -> float:
        return blocks.parts * statistics.fmean(
            _union(each, blocks.topk, tokens) for each in visible
        )

    rows = TILE if backward else forward_rows(heads.group)
    tile = min(rows // heads.group, queries)
    ctas, steps = heads.kv * shape.tokens / tile, union(tile) + _CTA_STEPS
    listed = heads.query * shape.tokens / TILE * union(1)
    if backward:
        return _KEY_MAJOR_BACKWARD * listed < _BACKWARD_STEP * ctas * steps
    # Each list costs about one more step, for its keys and its last, partly empty one.
    lists = heads.kv * shape.sequences * union(queries)
    key_major = _KEY_MAJOR_FORWARD * (listed + lists) + _KEY_MAJOR_LAUNCHES
    step = _FORWARD_STEP[rows] * (_L2_MISSES if 4 * length * heads.dim > _L2_BYTES else 1)
    return key_major < steps * max(step * ctas, _STEP_LATENCY)


def _union(visible: float, topk: int, tokens: float) -> float:
    """How many different blocks that many tokens are expected to choose."""
    if visible <= topk:
        return visible
    shared = min(_SHARED_BLOCKS, topk - 1)
    missed = ((visible - topk) / (visible - shared)) ** tokens
    return visible - (visible - shared) * missed
