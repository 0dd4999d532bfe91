"""Cuts a chunk's rows into row groups, and packs those into rounds.

A group has the tiles from the first key that any of its rows sees to the last. A round is as many
consecutive groups as have room for their tiles in the workspace, so packed documents need few.

A group's *height* is 64 rows. Only if one such group would not fit by itself are they all lower.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    of_lower_warps,
    pdl_wait,
    share_among_warps,
    warp_prefix_sum,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.plan import (
    GROUP_ROWS,
    MAX_GROUPS,
    STATE_ENTRIES,
    TABLE_LINES,
    TILE_KEYS,
)

# For each group: its first tile of keys, its number of tiles, that of the groups before it, and the
# first and the end group of its round.
FIRST_TILE, TILES, TILES_BEFORE, ROUND_FIRST, ROUND_END = range(TABLE_LINES)
# The entries of `state`: the number of groups and their height, whether a score was not finite, and
# the tickets that are drawn and finished. Those two counters have a line of L2 each.
GROUPS, HEIGHT, NOT_FINITE, DRAWN, FINISHED = 0, 1, 2, 32, 64


def table_parameter() -> Buffer:
    return T.Tensor((TABLE_LINES, MAX_GROUPS), T.int32)


def state_parameter() -> Buffer:
    return T.Tensor((STATE_ENTRIES,), T.int32)


@dataclass(frozen=True)
class Windows:
    starts: Buffer
    ends: Buffer
    keys: Expr


@T.macro
def window_of(windows: Windows, row: Expr) -> tuple[Expr, Expr]:
    """Clamped to the keys. That of a row past the last is empty."""
    start, end = T.alloc_var(T.int32), T.alloc_var(T.int32)
    start = 0
    end = 0
    if row < windows.starts.shape[0]:
        start = T.max(T.min(windows.starts[row], windows.keys), 0)
        end = T.max(T.min(windows.ends[row], windows.keys), 0)
    return start, end


@dataclass(frozen=True)
class Group:
    index: Expr
    height: Expr
    first_tile: Expr
    tiles: Expr
    first_strip: Expr  # of the workspace

    @property
    def first_row(self) -> Expr:
        return self.index * self.height

    def first_key(self, tile: Expr) -> Expr:
        return (self.first_tile + tile) * TILE_KEYS

    def strip(self, tile: Expr, row: Expr) -> Expr:
        """Both are counted from the group's first."""
        return self.first_strip + tile * self.height + row


def plan_groups_program(arch: str) -> Program:
    rows, key_tiles = T.dynamic("rows, key_tiles")

    @T.prim_func
    def indexer_loss_dense_plan_groups(
        starts: T.Tensor((rows,), T.int32),
        ends: T.Tensor((rows,), T.int32),
        keys: T.int32,
        strips: T.int32,
        min_height: T.int32,
        table: table_parameter(),
        state: state_parameter(),
        turns: T.Tensor((key_tiles,), T.int32),
    ) -> None:
        with T.Kernel(1, threads=MAX_GROUPS):
            warp_sums = T.alloc_shared((1, MAX_GROUPS // 32), T.int32)
            first_tile, tiles, height = (T.alloc_var(T.int32) for _ in range(3))
            group, windows = T.get_thread_binding(), Windows(starts, ends, keys)
            pdl_wait(arch)
            height = GROUP_ROWS
            _find_tiles(windows, height, first_tile, tiles)
            if materialize(T.syncthreads_or(tiles * GROUP_ROWS > strips)) != 0:
                height = min_height
                _find_tiles(windows, height, first_tile, tiles)
            in_warp = warp_prefix_sum(tiles)
            lower = T.warp_reduce_sum(of_lower_warps(share_among_warps(warp_sums, in_warp)))
            table[FIRST_TILE, group] = first_tile
            table[TILES, group] = tiles
            table[TILES_BEFORE, group] = lower + in_warp - tiles
            groups = materialize(T.truncdiv(rows + height - 1, height))
            T.sync_threads()
            _pack_rounds(table, groups, T.truncdiv(strips, height))

            if group < STATE_ENTRIES:
                state[group] = groups if group == GROUPS else height if group == HEIGHT else 0
            for key_tile in T.serial(group, key_tiles, MAX_GROUPS):
                turns[key_tile] = 0

    return indexer_loss_dense_plan_groups


@T.macro
def _find_tiles(windows: Windows, height: Expr, first_tile: T.Ref, tiles: T.Ref) -> None:
    """Those of this thread's group."""
    low, high = T.alloc_var(T.int32), T.alloc_var(T.int32)
    low = windows.keys
    high = 0
    for row in T.serial(height):
        start, end = window_of(windows, T.get_thread_binding() * height + row)
        low = T.Select(start < end, T.min(low, start), low)
        high = T.Select(start < end, T.max(high, end), high)
    first_tile = low // TILE_KEYS
    tiles = T.max(T.ceildiv(high, TILE_KEYS) - first_tile, 0)  # noqa: F841, a reference


@T.macro
def _pack_rounds(table: Buffer, groups: Expr, capacity: Expr) -> None:
    group, first = T.get_thread_binding(), T.alloc_var(T.int32)
    tiles_end = materialize(table[TILES_BEFORE, group] + table[TILES, group])
    first = 0
    while first < groups:
        fits = tiles_end - table[TILES_BEFORE, first] <= capacity
        end = materialize(T.syncthreads_count(group < groups and fits))
        if group >= first:
            table[ROUND_FIRST, group] = first
            table[ROUND_END, group] = end
        first = end
