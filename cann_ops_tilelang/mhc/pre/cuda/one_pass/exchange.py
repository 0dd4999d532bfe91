"""Sums a tile's partial results over the GEMM warps of a CTA, and then over its cluster.

In each step, every CTA sends every CTA one message:

    | the four dots of `pre`, for each token | the squares of each token | one token's other dots |

All CTAs need the first two parts for `x`. The last is for the token that the receiver *owns*, the
one in the slot of its rank. All add the messages in one order, and so get the same bits. With a
norm, the token warps then exchange the squares of `x` in the same way.

No inbox needs an empty mbarrier. A CTA sends for step s + 4 only when it is done with step s + 2.
So it has every CTA's message of that step, and those were sent when step s was done. The squares of
`x` are sent right after those of the step before have come, so for them two turns are enough.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import clusters
from cann_ops_tilelang._cuda.panels import table
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize, sum_over_lanes

from ..gates import inverse_rms, tree_sum
from ..plan import CLUSTER
from .shape import STREAMS, TURNS, WARPS, X_SQUARES_STORED, Shape, kept
from .stages import Walk

# So many GEMM warps send the parts that all CTAs get, and the others send the owners' parts.
_COMMON_WARPS = 4
_PARTS = 4  # so many lanes divide the senders of one sum


@dataclass(frozen=True)
class Exchange:
    shape: Shape
    rank: Expr
    partials: Buffer  # what `project` leaves for each GEMM warp
    inbox: Buffer  # [turns, senders, a message]
    arrived: Buffer  # an mbarrier for each turn
    x_inbox: Buffer  # [2, senders, tokens]
    x_arrived: Buffer  # an mbarrier for each of two turns

    def wait(self, step: Expr) -> Expr:
        return T.barrier_wait(self.arrived[step % TURNS], step // TURNS % 2)

    def dot_place(self, slot: Expr, row: Expr) -> Expr:
        return STREAMS * slot + row

    def squares_place(self, slot: Expr) -> Expr:
        return STREAMS * self.shape.tokens + slot

    def owned_place(self, row: Expr) -> Expr:
        return (STREAMS + 1) * self.shape.tokens + row - STREAMS


@T.macro
def allocate(shape: Shape, rank: Expr) -> Exchange:
    partials = table((WARPS * shape.warp_partials,), T.float32)
    inbox = table((TURNS, CLUSTER, shape.message_words), T.float32)
    x_inbox = table((2, CLUSTER, shape.tokens), T.float32)
    arrived = T.alloc_barrier([1] * TURNS)
    x_arrived = T.alloc_barrier([1] * 2)
    return Exchange(shape, rank, partials, inbox, arrived, x_inbox, x_arrived)


@dataclass(frozen=True)
class Route:
    """A lane's vector of four sums: where its terms lie, and its place in whose message."""

    source: Expr
    vector: Expr
    receiver: Expr


@T.macro
def find_route(shape: Shape, warp: Expr) -> Route:
    """Every sum is read from shared memory by few lanes, because its bandwidth is short."""
    lane, pitch = lane_index(), shape.partial_words // 4
    common = (STREAMS + 1) * shape.tokens // 4
    of_common = T.Select(lane < shape.tokens, lane * pitch, shape.tokens * (pitch - 1) + lane)
    of_owned = T.get_thread_binding() - 32 * _COMMON_WARPS
    slot, part = T.truncdiv(of_owned, pitch), T.truncmod(of_owned, pitch)
    is_owned = slot < shape.tokens and part > 0 and part < shape.form.rows // 4
    fields = (
        (T.Select(lane < common, of_common, -1), T.Select(is_owned, of_owned, -1)),
        (lane, common + part - 1),
        (warp, slot),
    )
    return Route(*(kept(T.Select(warp < _COMMON_WARPS, *each)) for each in fields))


@T.macro
def send(exchange: Exchange, step: Expr, warp: Expr, route: Route) -> None:
    shape, turn = exchange.shape, step % TURNS
    sums, part = (T.alloc_local((4,), T.float32) for _ in range(2))
    if route.source >= 0:
        for w in tuple(range(WARPS)):
            for i in T.vectorized(4):
                part[i] = exchange.partials[w * shape.warp_partials + 4 * route.source + i]
            for i in T.unroll(4):
                sums[i] = sums[i] + part[i] if w else part[i]
        for further in tuple(range(0, CLUSTER, _COMMON_WARPS)):
            if further == 0 or warp < _COMMON_WARPS:
                clusters.send(
                    route.receiver + further,
                    exchange.inbox[turn, exchange.rank, 4 * route.vector],
                    exchange.arrived[turn],
                    *(sums[i] for i in range(4)),
                )
    if warp == WARPS - 1 and T.shuffle_elect(32):
        words = T.Select(
            exchange.rank < shape.tokens, shape.message_words, (STREAMS + 1) * shape.tokens
        )
        T.mbarrier_arrive_expect_tx(exchange.arrived[turn], 4 * CLUSTER * words)


@T.macro
def sum_by_lanes(exchange: Exchange, step: Expr, place: Expr) -> Expr:
    """The cluster's sum for a place. The lanes 4, 8 and 12 further on must ask for the same."""
    total = T.alloc_var(T.float32)
    total = _sum_of_part(exchange, step, place, lane_index() // 4 % _PARTS)
    for distance in (4, 8):
        total += T.shfl_xor(total, distance)
    return total


def _sum_by_one_lane(exchange: Exchange, step: Expr, place: Expr) -> Expr:
    """With the bits of `sum_by_lanes`."""
    return tree_sum([_sum_of_part(exchange, step, place, part) for part in range(_PARTS)])


@T.macro
def store_stats(exchange: Exchange, walk: Walk, step: Expr, rms_eps: Expr, stats: Buffer) -> Expr:
    """Those of the token that this CTA owns. Each lane stores one value, and returns it."""
    rows, lane, slot = walk.shape.form.rows, lane_index(), walk.rank
    of_dot = T.Select(lane < STREAMS, exchange.dot_place(slot, lane), exchange.owned_place(lane))
    place = materialize(T.Select(lane < rows, of_dot, exchange.squares_place(slot)))
    total = materialize(_sum_by_one_lane(exchange, step, place))
    squares = T.shfl_sync(total, rows)
    inverse = materialize(inverse_rms(squares, STREAMS * walk.shape.channels, rms_eps))
    value = materialize(T.Select(lane < rows, total * inverse, inverse))
    token = materialize(walk.token(step, slot))
    if lane <= rows and token < walk.tokens:
        stats[T.cast(token, T.int64), lane] = value
    return value


def _sum_of_part(exchange: Exchange, step: Expr, place: Expr, part: Expr) -> Expr:
    senders = (2 * part + each for each in (0, 1, 8, 9))  # which share no bank with other parts
    return tree_sum([exchange.inbox[step % TURNS, sender, place] for sender in senders])


@T.macro
def send_x_squares(exchange: Exchange, step: Expr, warp: Expr, slot: Expr, squares: Expr) -> None:
    """The token warps take turns to send them for all, since few large messages cost less."""
    shape, lane, turn = exchange.shape, lane_index(), step & 1
    outbox = table((shape.tokens,), T.float32)
    vector = T.alloc_local((4,), T.float32)
    vectors = shape.tokens // 4
    if lane % shape.lanes == 0:
        outbox[slot] = squares
    if warp != (step + WARPS // 2) % WARPS:
        X_SQUARES_STORED.arrive()
    else:
        X_SQUARES_STORED.sync()
        for i in T.vectorized(4):
            vector[i] = outbox[lane % vectors * 4 + i]
        for first in T.unroll(0, CLUSTER, 32 // vectors):
            clusters.send(
                first + lane // vectors,
                exchange.x_inbox[turn, exchange.rank, lane % vectors * 4],
                exchange.x_arrived[turn],
                *(vector[i] for i in range(4)),
            )
        if T.shuffle_elect(32):
            T.mbarrier_arrive_expect_tx(exchange.x_arrived[turn], 4 * CLUSTER * shape.tokens)


@T.macro
def receive_x_squares(exchange: Exchange, step: Expr, slot: Expr) -> Expr:
    """For step -1 it returns at once, with no meaningful value."""
    senders = (first + lane_index() % _PARTS for first in range(0, CLUSTER, _PARTS))
    total = T.alloc_var(T.float32)
    T.barrier_wait(exchange.x_arrived[step & 1], (step >> 1) & 1)
    total = tree_sum([exchange.x_inbox[step & 1, sender, slot] for sender in senders])
    sum_over_lanes(total, _PARTS)
    return total
