"""A token's best blocks so far, which some neighbouring lanes keep sorted in their registers."""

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
class Ranking:
    """In descending order across the `lanes`. An empty place has -1 for its score and its block."""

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
    def places(self) -> int:
        return int(self.scores.shape[0])


@T.macro
def start(lanes: int, topk: int) -> Ranking:
    places = ceil_div(topk, lanes)
    scores, blocks = T.alloc_local((places,), T.float32), T.alloc_local((places,), T.int32)
    for place in tuple(range(places)):
        scores[place] = -1
        blocks[place] = -1
    return Ranking(lanes, scores, blocks)


@T.macro
def offer(
    best: Ranking,
    pooled: Sequence[Expr],
    first_block: Expr,
    own_block: Expr,
    settings: Settings,
    has_blocks: Expr = True,
) -> None:
    """Each lane offers consecutive blocks, from `first_block` on, and all of them at most 32.

    Blocks must come in ascending order. Of two equal scores, the lower block's is then there first.
    """
    blocks = [first_block + best.lane * len(pooled) + i for i in range(len(pooled))]
    scores = [
        materialize(_score(*each, own_block, settings)) for each in zip(pooled, blocks, strict=True)
    ]
    last_lane, last_place = divmod(settings.topk - 1, best.places)
    worst = materialize(T.shfl_sync(best.scores[last_place], last_lane, best.lanes))
    offered = [
        (b <= own_block) & (s > worst) & has_blocks for s, b in zip(scores, blocks, strict=True)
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
def _gather_bits(flags: Sequence[Expr], best: Ranking) -> Expr:
    """Those of all the ranking's lanes, lane after lane."""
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
    """Modulo their number, which is a power of two."""
    half = len(values) // 2
    if not half:
        return values[0]
    return T.Select(index & half == 0, _nth(values[:half], index), _nth(values[half:], index))


@T.macro
def _insert(best: Ranking, score: Expr, block: Expr) -> None:
    last = best.places - 1
    shifted = [materialize(T.shfl_up(x[last], 1, best.lanes)) for x in (best.scores, best.blocks)]
    lower_lane = T.Select(best.lane == 0, INFINITY, shifted[0]), shifted[1]
    for place in tuple(range(last, -1, -1)):
        above = (best.scores[place - 1], best.blocks[place - 1]) if place > 0 else lower_lane
        changes = materialize(score > best.scores[place])
        best.blocks[place] = T.Select(
            changes, T.Select(score > above[0], above[1], block), best.blocks[place]
        )
        best.scores[place] = T.Select(changes, T.min(score, above[0]), best.scores[place])
