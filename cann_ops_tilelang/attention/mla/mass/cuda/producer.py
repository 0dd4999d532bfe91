"""The producer's warps, which gather each work item's heads and then its keys into the ring."""

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, lists
from cann_ops_tilelang._cuda.lists import Lists, Slot
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize
from cann_ops_tilelang.attention.mla.cuda import keys
from cann_ops_tilelang.attention.mla.cuda.keys import ALL_PANELS, Cache, Heads
from cann_ops_tilelang.attention.mla.mass.cuda.stages import (
    NO_KEYS,
    PRODUCER_THREADS,
    Ring,
    WorkItems,
    producer_acquire,
    producer_commit,
)


@T.macro
def run(
    ring: Ring, items: WorkItems, cta: Expr, queries: Heads, cache: Cache, key_lists: Lists
) -> None:
    shape, item, position = ring.shape, T.alloc_var(T.int32), T.alloc_var(T.int32)
    # Those of the next tile. Each warp reads them all, so that all agree on which tiles to skip.
    indices = T.alloc_local((shape.keys // 32,), T.int32)
    item = cta
    while item < items.count:
        query, group, first_tile, stride = items.decode(item)
        position = first_tile * shape.keys
        offset = lists.offset_of(key_lists, query)
        _read_indices(key_lists, query, position, indices)
        for step in T.serial(shape.query_steps):
            producer_acquire(ring)
            first_head = materialize(group * shape.heads + step * shape.keys)
            keys.fetch_heads(
                queries, query, first_head, ring.tile, shape.keys, PRODUCER_THREADS, ALL_PANELS
            )
            producer_commit(ring, NO_KEYS)
        item += items.ctas
        if item < items.count:
            _prefetch_list(key_lists, items.decode(item)[0])
        while position < key_lists.entries:
            slots = [key_lists.slot(indices[i], offset) for i in range(shape.keys // 32)]
            _read_indices(key_lists, query, position + stride * shape.keys, indices)
            _fetch_keys(ring, cache, slots, position)
            position += stride * shape.keys
    # This step ends the last work item. A thread must not exit with arrivals pending.
    producer_acquire(ring)
    producer_commit(ring, NO_KEYS)
    T.ptx_commit_group()
    T.ptx_wait_group(0)


@T.macro
def _read_indices(key_lists: Lists, query: Expr, position: Expr, indices: Buffer) -> None:
    for i in T.unroll(indices.shape[0]):
        indices[i] = key_lists.index(query, position + i * 32 + lane_index())


@T.macro
def _prefetch_list(key_lists: Lists, query: Expr) -> None:
    """Each thread asks L2 for lines of 32 entries."""
    first = T.get_thread_binding() % PRODUCER_THREADS * 32
    for position in T.serial(first, key_lists.entries, PRODUCER_THREADS * 32):
        l2.prefetch(key_lists.indices, (query, position))


@T.macro
def _fetch_keys(ring: Ring, cache: Cache, slots: list[Slot], position: Expr) -> None:
    """Lane `i` has the slots of the tile's rows `i` and `32 + i`. One without keys is no step."""
    exists = tuple(materialize(T.cast(T.ballot(slot.exists), T.uint32)) for slot in slots)
    numbers = [T.Select(slot.exists, T.cast(slot.number, T.int32), -1) for slot in slots]
    if exists[0] | exists[-1] != 0:
        rows = keys.rows_of_thread(ring.shape.keys, PRODUCER_THREADS)
        own = [
            materialize(T.shfl_sync(numbers[n * len(slots) // len(rows)], row % 32))
            for n, row in enumerate(rows)
        ]
        producer_acquire(ring)
        keys.fetch(cache, [Slot(slot, slot >= 0) for slot in own], ring.tile, rows, ALL_PANELS)
        producer_commit(ring, position, exists)
