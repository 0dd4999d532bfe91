"""Turns the sets of keys that pass into a row's shortlist, for `filter`. Eight lanes share a row.

The entries collect in shared memory, and leave in whole vectors. L2 takes several times as long
over stores of two bytes.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import panels
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    popcount,
    prefix_sum_over_lanes,
)
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import ROW_LANES

# The store is in PTX so that its address is counted down in one register.
PRELUDE = f"""{panels.PRELUDE}
__device__ __forceinline__ void store_entry(unsigned address, int entry) {{
  asm volatile("st.shared.u16 [%0], %1;" :: "r"(address), "h"((unsigned short)entry) : "memory");
}}
"""

_VECTOR = ROW_LANES  # entries in 16 bytes


@dataclass(frozen=True)
class RowList:
    shortlists: Buffer
    row: Expr
    staged: Buffer  # [members, entries]. A row holds what one `append` can add, and a vector more.
    member: Expr
    counts: Buffer  # of all entries so far, and of those that are still staged

    @property
    def length(self) -> Expr:
        """It may pass the capacity of the shortlist, and the entries that do are dropped."""
        return self.counts[0]


@T.macro
def begin(shortlists: Buffer, row: Expr, staged: Buffer, member: Expr) -> RowList:
    counts = T.alloc_local((2,), T.int32)
    counts[0] = 0
    counts[1] = 0
    return RowList(shortlists, row, staged, member, counts)


@T.macro
def append(own: RowList, masks: Buffer, first: Expr) -> None:
    """Add the positions `first + i` for this lane's set bits `i`. Whole warps call this."""
    packs = int(masks.shape[0])
    address = T.alloc_var(T.uint32)
    entry = prefix_sum_over_lanes(sum([popcount(masks[pack]) for pack in range(packs)]), ROW_LANES)
    added = materialize(T.shfl_sync(entry, ROW_LANES - 1, ROW_LANES))
    if T.any_sync(own.counts[1] + added > own.staged.shape[1]) != 0:
        flush(own, 0)
    address = _address(own.staged, (own.member, materialize(own.counts[1] + entry)))
    own.counts[0] += added
    own.counts[1] += added
    for pack in tuple(reversed(range(packs))):
        while masks[pack] != 0:
            address -= 2
            position = first + pack * 32 + radix.pop_highest(masks[pack])
            T.call_extern("handle", "store_entry", address, position)


def _address(staged: Buffer, index: tuple[Expr, Expr]) -> Expr:
    return T.call_extern(T.uint32, "held_address", T.access_ptr(staged[index], "r", 1))


@T.macro
def flush(own: RowList, padding: int = _VECTOR - 1) -> None:
    """Write the whole vectors that the staged entries and some `padding` make."""
    vector = T.alloc_var(T.int32)
    lane = lane_index() % ROW_LANES
    written = materialize((own.counts[0] - own.counts[1]) // _VECTOR)
    vectors = materialize((own.counts[1] + padding) // _VECTOR)
    T.sync_warp()
    vector = lane
    while vector < T.min(vectors, own.shortlists.shape[1] // _VECTOR - written):
        source, target = materialize(vector), materialize(written + vector)
        for i in T.vectorized(_VECTOR):
            own.shortlists[own.row, target * _VECTOR + i] = own.staged[
                own.member, source * _VECTOR + i
            ]
        vector += ROW_LANES
    own.counts[1] -= vectors * _VECTOR
    left = materialize(
        own.staged[own.member, T.min(vectors * _VECTOR + lane, own.staged.shape[1] - 1)]
    )
    T.sync_warp()
    panels.store_shared_unfenced(own.staged, (own.member, lane), left)
    T.sync_warp()
