"""Brings any 32 keys into a warp's registers, as the A operand of two GEMMs.

Lane `i` names key `i`, and `dots.row_of_lane` says where that key ends up.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize, warp_index
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys
from cann_ops_tilelang.attention.hisa.cuda.score import dots

PRELUDE = l2.PRELUDE + dots.PRELUDE


@dataclass(frozen=True)
class Gatherer:
    keys: Keys
    block_table: Buffer
    staged: Buffer
    slabs: list[Buffer]
    next_key: Buffer  # the base and the distance of this lane's key, as `Keys` takes them


@T.macro
def allocate(keys: Keys, block_table: Buffer, dim: int, threads: int) -> Gatherer:
    staged = tiles.operand(2, threads // 2, dim, T.float8_e4m3fn)
    slabs = [dots.allocate_slab(threads // 2, dim) for _ in range(2)]
    next_key = T.alloc_local((2,), T.int32)
    return Gatherer(keys, block_table, staged, slabs, next_key)


@T.macro
def look_up(gatherer: Gatherer, request: Expr, position: Expr) -> None:
    """Name the key of the next `fetch`. Any position from 0 on is safe."""
    if gatherer.keys.paged:
        size = int(gatherer.keys.scales.shape[1])
        entry = materialize(T.min(position // size, gatherer.block_table.shape[1] - 1))
        gatherer.next_key[0] = gatherer.block_table[request, entry]
        gatherer.next_key[1] = position % size
    else:
        gatherer.next_key[0] = position
        gatherer.next_key[1] = 0


def _address(source: Buffer, index: tiles.Index) -> Expr:
    return T.call_extern(T.uint64, "(unsigned long long)", T.access_ptr(source[index], "r", 1))


@T.macro
def fetch(gatherer: Gatherer, policy: Expr = None) -> Expr:
    """Start to copy the warp's keys. Returns the scale of this lane's."""
    keys, staged = gatherer.keys, gatherer.staged
    base, distance = gatherer.next_key[0], gatherer.next_key[1]
    across, lane = int(staged.shape[2]) // 16, lane_index()
    dim, column = int(keys.values.shape[-1]), lane % across * 16
    own_address = materialize(_address(keys.values, (*keys.index(base, distance), 0)))
    # Neighbouring lanes copy the keys that they have named, one at a time.
    for sweep in tuple(range(across)):
        address = T.shfl_sync(own_address, sweep, across) + T.cast(column % dim, T.uint64)
        slab, row = dots.row_of_lane(lane // across * across + sweep)
        l2.fetch_from(
            T.call_extern("handle", "(void*)", address),
            staged,
            (slab, warp_index() * 16 + row, column),
            exists=column < dim if dim < across * 16 else None,
            policy=policy,
        )
    return keys.scale(base, distance)
