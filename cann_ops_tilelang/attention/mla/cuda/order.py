"""Sorts each list's slots for the backward pass. A CTA takes one query.

    ordered[t] = sort(the valid slots among indices[t] + offsets[t]), and then -1
    lengths[t] = the number of valid slots

CTAs that walk sorted lists at the same time sweep the keys together, so their atomic adds find the
gradient's rows in L2. On lists in random order, those adds take 1.5 times as long.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import ALL_BITS, Buffer, Expr, materialize
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.contract import MAX_INDICES
from cann_ops_tilelang.attention.mla.cuda import lists

_THREADS = 512


def order_program() -> Program:
    tokens, chunk = T.dynamic("tokens, chunk", T.int64)
    entries = T.dynamic("entries")

    @T.prim_func
    def mla_order(
        indices: T.Tensor((tokens, entries), T.int32),
        offsets: lists.offsets_parameter(),
        words_per_offset: T.int32,
        slot_count: T.int32,
        ordered: T.Tensor((chunk, entries), T.int32),
        lengths: T.Tensor((chunk,), T.int32),
        first_query: T.int32,
        query_count: T.int32,
    ) -> None:
        with T.Kernel(query_count, threads=_THREADS) as in_chunk:
            source = lists.Lists(indices, offsets, words_per_offset, slot_count)
            # The slots are sorted as unsigned numbers, so that -1 comes last.
            table = T.alloc_shared((MAX_INDICES,), T.uint32)
            offset, descends = lists.offset_of(source, first_query + in_chunk), T.alloc_var(T.int32)
            for position in T.serial(T.get_thread_binding(), entries, _THREADS):
                listed = source.slot(materialize(indices[first_query + in_chunk, position]), offset)
                table[position] = T.Select(listed.exists, listed.number, ALL_BITS)
            T.sync_threads()
            # A list that is in order already skips the sort.
            descends = 0
            for position in T.serial(T.get_thread_binding(), entries - 1, _THREADS):
                descends |= T.cast(table[position] > table[position + 1], T.int32)
            any_descends = materialize(T.syncthreads_or(descends))
            if any_descends != 0:
                _sort(table, entries)
            for position in T.serial(T.get_thread_binding(), entries, _THREADS):
                slot = materialize(T.cast(table[position], T.int32))
                ordered[in_chunk, position] = slot
                after = T.cast(table[T.min(position + 1, entries - 1)], T.int32)
                if (slot >= 0) & ((position == entries - 1) | (after < 0)):
                    lengths[in_chunk] = position + 1
                if (slot < 0) & (position == 0):
                    lengths[in_chunk] = 0

    return mla_order


@T.macro
def _sort(table: Buffer, size: Expr) -> None:
    """A bitonic sort whose comparisons all point one way, so `size` need not be a power of two.

    Each round of the outer loop joins sorted blocks of `block` entries in pairs.
    """
    block, distance, pair = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
    block = 1
    while block < size:
        distance = block
        while distance > 0:
            pair = T.get_thread_binding()
            while 2 * pair - (pair & (distance - 1)) < size:
                low = materialize(2 * pair - (pair & (distance - 1)))
                high = materialize(low ^ T.Select(distance == block, 2 * block - 1, distance))
                if high < size:
                    values = materialize(table[low]), materialize(table[high])
                    table[low] = T.min(*values)
                    table[high] = T.max(*values)
                pair += _THREADS
            T.sync_threads()
            distance >>= 1
        block <<= 1
