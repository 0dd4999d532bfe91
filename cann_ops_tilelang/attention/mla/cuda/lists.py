"""The queries' lists of keys."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, panels
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize

_INT32_MAX = 2**31 - 1
_READS_IN_FLIGHT = 8


def indices_parameter(tokens: Expr) -> Buffer:
    return T.Tensor((tokens, T.dynamic("picks")), T.int32)


def offsets_parameter() -> Buffer:
    """As words, of which `offset_words` make an offset. With 0 there are no offsets."""
    return T.Tensor((T.dynamic("all_offset_words", T.int64),), T.int32)


@dataclass(frozen=True)
class Slot:
    number: Expr  # anything, unless it exists
    exists: Expr


@dataclass(frozen=True)
class Lists:
    indices: Buffer
    offsets: Buffer
    offset_words: Expr
    slots: Expr

    @property
    def picks(self) -> Expr:
        return self.indices.shape[1]

    def index(self, query: Expr, position: Expr) -> Expr:
        return T.if_then_else(position < self.picks, self.indices[query, position], -1)

    def slot(self, index: Expr, offset: Expr) -> Slot:
        """A negative sum wraps to beyond any cache."""
        total = materialize(T.cast(index, T.uint32) + T.cast(offset, T.uint32))
        return Slot(total, (materialize(index) >= 0) & (total < T.cast(self.slots, T.uint32)))


@T.macro
def offset_of(lists: Lists, query: Expr) -> Expr:
    """One that int32 can't hold becomes its largest value, which skips every index just as well."""
    offset = T.alloc_var(T.int32)
    offset = 0
    if lists.offset_words > 0:
        first = T.cast(query, T.int64) * lists.offset_words
        low, high = (
            materialize(lists.offsets[first]),
            materialize(lists.offsets[first + lists.offset_words - 1]),
        )
        offset = T.Select((lists.offset_words == 1) | (high == low >> 31), low, _INT32_MAX)
    return offset


@T.macro
def prefetch(lists: Lists, query: Expr, team: Team) -> None:
    """Ask L2 for as much of a list as a line for each thread holds."""
    if team.thread * 32 < lists.picks:
        l2.prefetch(lists.indices, (query, team.thread * 32))


@T.macro
def count_tiles(
    lists: Lists, query: Expr, keys: int, first: Expr, stride: Expr, team: Team, table: Buffer
) -> Expr:
    """Of the tiles `first`, `first + stride` and so on, those up to the last with any index >= 0.

    `table` is shared, and `[teams, warps]`. Another barrier must come before its next use.
    """
    count, tile = T.alloc_var(T.int32), T.alloc_var(T.int32)
    count = 0
    tile = team.thread // keys
    while (first + tile * stride) * keys < lists.picks:
        for _ in T.unroll(_READS_IN_FLIGHT):
            index = materialize(
                lists.index(query, (first + tile * stride) * keys + team.thread % keys)
            )
            count = T.Select(index >= 0, tile + 1, count)
            tile += team.threads // keys
    panels.store_shared_unfenced(table, (team.index, team.thread // 32), T.warp_reduce_max(count))
    team.sync()
    return materialize(T.warp_reduce_max(table[team.index, team.thread % table.shape[1]]))
