"""A token's best blocks so far, which some neighbouring lanes keep sorted in their registers."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, bits_below, highest_bit, pinned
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
    pooled: Expr,
    first_block: Expr,
    own_block: Expr,
    settings: Settings,
    has_block: Expr = True,
) -> None:
    """Each lane offers a block, from `first_block` on. Blocks must come in ascending order.

    Of two equal scores, the lower block's is then there first.
    """
    waiting = T.alloc_var(T.uint32)
    block = first_block + best.lane
    forced = (block < settings.init_blocks) | (own_block - block < settings.local_blocks)
    # The maximum turns NaN into 0.
    score = pinned(T.Select(forced, INFINITY, T.max(pooled, 0.0)))
    last_lane, last_place = divmod(settings.topk - 1, best.places)
    worst = pinned(T.shfl_sync(best.scores[last_place], last_lane, best.lanes))
    offered = (block <= own_block) & (score > worst) & has_block
    first_lane = T.cast(T.get_thread_binding() & (32 - best.lanes), T.uint32)
    waiting = T.cast(T.ballot(offered), T.uint32) >> first_lane & bits_below(best.lanes)
    while T.any_sync(waiting) != 0:
        source = pinned(highest_bit(waiting & (~waiting + 1)))
        next_score = pinned(T.shfl_sync(score, source, best.lanes))
        _insert(best, pinned(T.Select(waiting != 0, next_score, -1.0)), first_block + source)
        waiting &= waiting - 1


@T.macro
def _insert(best: Ranking, score: Expr, block: Expr) -> None:
    last = best.places - 1
    shifted = [pinned(T.shfl_up(x[last], 1, best.lanes)) for x in (best.scores, best.blocks)]
    lower_lane = T.Select(best.lane == 0, INFINITY, shifted[0]), shifted[1]
    for place in tuple(range(last, -1, -1)):
        above = (best.scores[place - 1], best.blocks[place - 1]) if place > 0 else lower_lane
        changes = pinned(score > best.scores[place])
        best.blocks[place] = T.Select(
            changes, T.Select(score > above[0], above[1], block), best.blocks[place]
        )
        best.scores[place] = T.Select(changes, T.min(score, above[0]), best.scores[place])
