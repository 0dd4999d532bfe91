"""Sums a token's partial results over the warps of a CTA, and then over the CTAs of its cluster.

Warp `w` of every CTA has the same token. Each sends all the others what they need for `x`:

    | the four dots of `pre` | the squares of the streams | those of the previous token's `x` |

The other dots go only to CTA `w`, the token's *owner*. Every CTA adds the messages in the order of
their senders, and so gets the same bits.

Two turns of each buffer are enough. A warp sends for a step only after it has the messages of the
step before, and their senders had by then read those of the step before that.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import clusters
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize

from ..gates import tree_sum
from .slots import STREAMS

_TURNS = 2
_MESSAGE = 8
SQUARES, X_SQUARES = STREAMS, STREAMS + 1  # places in a message


@dataclass(frozen=True)
class Exchange:
    partials: Buffer  # [turns, warps, tokens, dots and parts of the squares]
    inbox: Buffer  # [turns, tokens, senders, a message]
    owned: Buffer  # [turns, senders, the other dots], or None if there are none
    arrived: Buffer  # an mbarrier for each turn and token
    warp: Expr
    rank: Expr

    @property
    def senders(self) -> int:
        return int(self.inbox.shape[2])

    @property
    def other_dots(self) -> int:
        return 0 if self.owned is None else int(self.owned.shape[2])

    @property
    def is_owner(self) -> Expr:
        return self.warp == self.rank

    def mbarrier(self, turn: Expr) -> Expr:
        return self.arrived[turn * self.inbox.shape[1] + self.warp]


def shared_bytes(size: int, warps: int, rows: int) -> int:
    partials = warps * warps * _partial_columns(rows)
    return 4 * _TURNS * (partials + size * (warps * _MESSAGE + rows - STREAMS))


def _partial_columns(rows: int) -> int:
    """12 or 28, with which the MMA's layout meets each bank once."""
    return -(-rows // 8) * 8 + 4


@T.macro
def allocate(size: int, warps: int, rows: int, warp: Expr, rank: Expr) -> Exchange:
    partials = T.alloc_shared((_TURNS, warps, warps, _partial_columns(rows)), T.float32)
    inbox = T.alloc_shared((_TURNS, warps, size, _MESSAGE), T.float32)
    owned = T.alloc_shared((_TURNS, size, rows - STREAMS), T.float32) if rows > STREAMS else None
    arrived = T.alloc_barrier([1] * (_TURNS * warps))
    return Exchange(partials, inbox, owned, arrived, warp, rank)


@T.macro
def send(exchange: Exchange, step: Expr, x_squares: Expr) -> None:
    _, warps, _, columns = map(int, exchange.partials.shape)
    lane, turn, warp, rank = lane_index(), step & 1, exchange.warp, exchange.rank
    message = T.alloc_local((4,), T.float32)
    column = T.min(lane, columns - 1)
    total = materialize(tree_sum([exchange.partials[turn, w, warp, column] for w in range(warps)]))

    # Two neighbouring lanes send one CTA the halves of its message.
    half = lane % 2
    for i in T.unroll(4):
        message[i] = T.shfl_sync(total, half * (columns - 4) + i)
    if half == 1:
        message[0] = tree_sum([message[i] for i in range(4)])
        message[1] = x_squares
    if lane // 2 < exchange.senders:
        clusters.send(
            lane // 2, exchange.inbox[turn, warp, rank, 4 * half], exchange.mbarrier(turn), message
        )
    if exchange.other_dots:
        for i in T.unroll(4):
            message[i] = T.shfl_sync(total, STREAMS + 4 * lane + i)
        if 4 * lane < exchange.other_dots:
            clusters.send(
                warp, exchange.owned[turn, rank, 4 * lane], exchange.mbarrier(turn), message
            )
    if T.shuffle_elect(32):
        values = _MESSAGE + T.Select(exchange.is_owner, exchange.other_dots, 0)
        T.mbarrier_arrive_expect_tx(exchange.mbarrier(turn), 4 * exchange.senders * values)


@T.macro
def receive(exchange: Exchange, step: Expr) -> Expr:
    """Each lane gets the cluster's sum for its place in a message, `lane % 8`."""
    lane, turn = lane_index(), step & 1
    T.barrier_wait(exchange.mbarrier(turn), (step >> 1) & 1)
    total = T.alloc_var(T.float32)
    total = tree_sum(
        [
            exchange.inbox[turn, exchange.warp, first + lane // _MESSAGE, lane % _MESSAGE]
            for first in range(0, exchange.senders, 32 // _MESSAGE)
        ]
    )
    for distance in (_MESSAGE, 2 * _MESSAGE):
        total += T.shfl_xor(total, distance)
    return total


def other_dot(exchange: Exchange, step: Expr, row: Expr) -> Expr:
    """For the owner, after `receive`."""
    senders = range(exchange.senders)
    return tree_sum([exchange.owned[step & 1, sender, row - STREAMS] for sender in senders])
