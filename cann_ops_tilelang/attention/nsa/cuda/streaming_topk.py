"""A streaming top-k of a token's blocks, which some neighbouring lanes keep sorted in registers.

    score[j] = inf                     if j < init_blocks or own_block - j < local_blocks
               max(pooled[j], 0)       otherwise
    result   = the `topk` blocks j <= own_block of highest score; ties go to the lower block

The k-th best score so far is the threshold. Only a block that beats it is inserted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bits_below,
    lowest_bit,
    materialize,
    sum_over_lanes,
)
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.nsa.contract import Settings


@dataclass(frozen=True)
class TopK:
    """The best blocks so far, in descending order of score. Rank `r` is in lane `r // per_lane`.

    A rank that is still empty has -1 for its score and its block.
    """

    lanes: int
    scores: Buffer
    blocks: Buffer

    @property
    def token(self) -> Expr:
        return T.get_thread_binding() // self.lanes

    @property
    def lane(self) -> Expr:
        return T.get_thread_binding() % self.lanes

    @property
    def per_lane(self) -> int:
        return int(self.scores.shape[0])


@T.macro
def start(lanes: int, topk: int) -> TopK:
    per_lane = ceil_div(topk, lanes)
    scores, blocks = T.alloc_local((per_lane,), T.float32), T.alloc_local((per_lane,), T.int32)
    for i in tuple(range(per_lane)):
        scores[i] = -1
        blocks[i] = -1
    return TopK(lanes, scores, blocks)


@T.macro
def offer(
    best: TopK,
    pooled: Sequence[Expr],
    first_block: Expr,
    own_block: Expr,
    settings: Settings,
    has_blocks: Expr = True,
) -> None:
    """Insert the blocks that beat the threshold.

    Each lane brings the `pooled` scores of some consecutive blocks. Lane 0's start at
    `first_block`, and all lanes together bring at most 32. Calls must bring blocks in ascending
    order, so that of two equal scores the lower block's is there first.
    """
    blocks = [first_block + best.lane * len(pooled) + i for i in range(len(pooled))]
    scores = [
        materialize(_score(*each, own_block, settings)) for each in zip(pooled, blocks, strict=True)
    ]
    last_lane, last_register = divmod(settings.topk - 1, best.per_lane)
    threshold = materialize(T.shfl_sync(best.scores[last_register], last_lane, best.lanes))
    offered = [
        (b <= own_block) & (s > threshold) & has_blocks for s, b in zip(scores, blocks, strict=True)
    ]
    waiting = T.alloc_var(T.uint32)
    waiting = _gather_bits(offered, best)
    while T.any_sync(waiting) != 0:
        index = materialize(lowest_bit(waiting))
        next_score = materialize(T.shfl_sync(_nth(scores, index), index // len(scores), best.lanes))
        _insert(best, materialize(T.Select(waiting != 0, next_score, -1.0)), first_block + index)
        waiting &= waiting - 1


def _score(pooled: Expr, block: Expr, own_block: Expr, settings: Settings) -> Expr:
    forced = (block < settings.init_blocks) | (own_block - block < settings.local_blocks)
    # The maximum turns NaN into 0.
    return T.Select(forced, INFINITY, T.max(pooled, 0.0))


@T.macro
def _gather_bits(flags: Sequence[Expr], best: TopK) -> Expr:
    """The flags of all of the token's lanes as one mask, lane after lane."""
    bits = T.alloc_var(T.uint32)
    if len(flags) == 1:
        first_lane = T.cast(T.get_thread_binding() & (32 - best.lanes), T.uint32)
        bits = T.cast(T.ballot(flags[0]), T.uint32) >> first_lane & bits_below(best.lanes)
    else:
        own = sum(T.Select(flag, T.uint32(1 << i), T.uint32(0)) for i, flag in enumerate(flags))
        bits = own << T.cast(best.lane * len(flags), T.uint32)
        sum_over_lanes(bits, best.lanes)
    return bits


def _nth(values: Sequence[Expr], index: Expr) -> Expr:
    """`values[index % len(values)]`, for a length that is a power of two."""
    half = len(values) // 2
    if not half:
        return values[0]
    return T.Select(index & half == 0, _nth(values[:half], index), _nth(values[half:], index))


@T.macro
def _insert(best: TopK, score: Expr, block: Expr) -> None:
    """Each rank that the score beats takes either it, or what the rank before held."""
    last = best.per_lane - 1
    shifted = [materialize(T.shfl_up(x[last], 1, best.lanes)) for x in (best.scores, best.blocks)]
    lower_lane = T.Select(best.lane == 0, INFINITY, shifted[0]), shifted[1]
    for i in tuple(range(last, -1, -1)):
        greater = (best.scores[i - 1], best.blocks[i - 1]) if i > 0 else lower_lane
        changes = materialize(score > best.scores[i])
        best.blocks[i] = T.Select(
            changes, T.Select(score > greater[0], greater[1], block), best.blocks[i]
        )
        best.scores[i] = T.Select(changes, T.min(score, greater[0]), best.scores[i])
