"""Reads the queries' lists. An entry's slot in the cache is its index plus its query's offset."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import l2
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.panels import store_shared_unfenced
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize

_INT32_MAX = 2**31 - 1
_READS_IN_FLIGHT = 8


def indices_parameter(tokens: Expr) -> Buffer:
    return T.Tensor((tokens, T.dynamic("entries")), T.int32)


def offsets_parameter() -> Buffer:
    """The offsets as int32 words, so that one kernel takes both int32 and int64."""
    return T.Tensor((T.dynamic("offset_words", T.int64),), T.int32)


@dataclass(frozen=True)
class Slot:
    number: Expr  # meaningless unless the slot exists
    exists: Expr


@dataclass(frozen=True)
class Lists:
    indices: Buffer
    offsets: Buffer
    words_per_offset: Expr  # 1 or 2, or 0 if there are no offsets
    slot_count: Expr

    @property
    def entries(self) -> Expr:
        return self.indices.shape[1]

    def index(self, query: Expr, position: Expr) -> Expr:
        return T.if_then_else(position < self.entries, self.indices[query, position], -1)

    def slot(self, index: Expr, offset: Expr) -> Slot:
        """The sum is unsigned, so a negative one wraps around to beyond the end of any cache."""
        number = materialize(T.cast(index, T.uint32) + T.cast(offset, T.uint32))
        exists = (materialize(index) >= 0) & (number < T.cast(self.slot_count, T.uint32))
        return Slot(number, exists)


@T.macro
def offset_of(lists: Lists, query: Expr) -> Expr:
    """An offset outside int32 becomes int32's largest value, which also skips every index."""
    offset = T.alloc_var(T.int32)
    offset = 0
    if lists.words_per_offset > 0:
        first = T.cast(query, T.int64) * lists.words_per_offset
        low, high = (
            materialize(lists.offsets[first]),
            materialize(lists.offsets[first + lists.words_per_offset - 1]),
        )
        offset = T.Select((lists.words_per_offset == 1) | (high == low >> 31), low, _INT32_MAX)
    return offset


@T.macro
def prefetch(lists: Lists, query: Expr, team: Team) -> None:
    """Prefetch the start of a list into L2. Each thread asks for one line of 32 entries."""
    if team.thread * 32 < lists.entries:
        l2.prefetch(lists.indices, (query, team.thread * 32))


@T.macro
def count_tiles(
    lists: Lists, query: Expr, tile_keys: int, first: Expr, stride: Expr, team: Team, table: Buffer
) -> Expr:
    """Count the tiles `first`, `first + stride` and so on, up to the last with an index >= 0.

    `table` is `[teams, warps]` in shared memory. Another barrier must come before its next use.
    """
    count, tile = T.alloc_var(T.int32), T.alloc_var(T.int32)
    count = 0
    tile = team.thread // tile_keys
    while (first + tile * stride) * tile_keys < lists.entries:
        for _ in T.unroll(_READS_IN_FLIGHT):
            index = materialize(
                lists.index(query, (first + tile * stride) * tile_keys + team.thread % tile_keys)
            )
            count = T.Select(index >= 0, tile + 1, count)
            tile += team.threads // tile_keys
    store_shared_unfenced(table, (team.index, team.thread // 32), T.warp_reduce_max(count))
    team.sync()
    return materialize(T.warp_reduce_max(table[team.index, team.thread % table.shape[1]]))
