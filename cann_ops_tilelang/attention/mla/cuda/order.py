"""Puts each list's slots in ascending order, with the skipped ones last.

CTAs that walk such lists side by side sweep the keys together, so that their atomic adds find the
gradient's rows in L2. On lists in random order those take half as long again.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import ALL_BITS, Buffer, Expr, materialize
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.contract import MAX_INDICES
from cann_ops_tilelang.attention.mla.cuda import lists

_THREADS = 512


def order_program() -> Program:
    tokens, chunk = T.dynamic("tokens, chunk", T.int64)
    picks = T.dynamic("picks")

    @T.prim_func
    def mla_order(
        indices: T.Tensor((tokens, picks), T.int32),
        offsets: lists.offsets_parameter(),
        offset_words: T.int32,
        slots: T.int32,
        ordered: T.Tensor((chunk, picks), T.int32),
        lengths: T.Tensor((chunk,), T.int32),
        first: T.int32,
        count: T.int32,
    ) -> None:
        with T.Kernel(count, threads=_THREADS) as own:
            source = lists.Lists(indices, offsets, offset_words, slots)
            # Unsigned, so that -1 is the largest.
            table = T.alloc_shared((MAX_INDICES,), T.uint32)
            offset, descends = lists.offset_of(source, first + own), T.alloc_var(T.int32)
            for position in T.serial(T.get_thread_binding(), picks, _THREADS):
                listed = source.slot(materialize(indices[first + own, position]), offset)
                table[position] = T.Select(listed.exists, listed.number, ALL_BITS)
            T.sync_threads()
            descends = 0
            for position in T.serial(T.get_thread_binding(), picks - 1, _THREADS):
                descends |= T.cast(table[position] > table[position + 1], T.int32)
            any_descends = materialize(T.syncthreads_or(descends))
            if any_descends != 0:
                _sort(table, picks)
            for position in T.serial(T.get_thread_binding(), picks, _THREADS):
                slot = materialize(T.cast(table[position], T.int32))
                ordered[own, position] = slot
                after = T.cast(table[T.min(position + 1, picks - 1)], T.int32)
                if (slot >= 0) & ((position == picks - 1) | (after < 0)):
                    lengths[own] = position + 1
                if (slot < 0) & (position == 0):
                    lengths[own] = 0

    return mla_order


@T.macro
def _sort(table: Buffer, size: Expr) -> None:
    """A bitonic network whose comparisons all point one way, so that any size will do."""
    run, distance, pair = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
    run = 1
    while run < size:
        distance = run
        while distance > 0:
            pair = T.get_thread_binding()
            while 2 * pair - (pair & (distance - 1)) < size:
                low = materialize(2 * pair - (pair & (distance - 1)))
                high = materialize(low ^ T.Select(distance == run, 2 * run - 1, distance))
                if high < size:
                    values = materialize(table[low]), materialize(table[high])
                    table[low] = T.min(*values)
                    table[high] = T.max(*values)
                pair += _THREADS
            T.sync_threads()
            distance >>= 1
        run <<= 1
