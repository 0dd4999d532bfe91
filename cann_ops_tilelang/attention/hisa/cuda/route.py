"""Turns "the blocks that each row kept" into "the rows that kept each block"."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table, work_queue
from cann_ops_tilelang.attention.hisa.cuda.shapes import TABLE_LINES

_WARPS = 8


def route_program(settings: Settings, paged: bool, arch: str) -> Program:
    """Neighbouring sequences may share a cell of the grid, so each numbers its lists one higher.

    Requests all begin at block 0. Each has its own numbers, and its own rows' part of each column.
    """
    table_columns, chunk_rows = T.dynamic("table_columns, chunk_rows")
    requests, table_width = T.dynamic("requests, table_width")
    groups, counter_count, slot_count = T.dynamic("groups, counter_count, slot_count")

    @T.prim_func
    def hisa_route(
        table: T.Tensor((TABLE_LINES, table_columns), T.int32),
        rows: T.int32,
        listed_rows: T.int32,
        block_table: T.Tensor((requests, table_width), T.int32),
        chosen: T.Tensor((chunk_rows, settings.block_topk), T.int32),
        counters: T.Tensor((groups, counter_count), T.int32),
        slots: T.Tensor((groups, slot_count), T.int32),
        group_rows: T.int32,
        piece_rows: T.int32,
        columns: T.int32,
    ) -> None:
        # A warp takes one index among the blocks of 32 rows.
        across = T.ceildiv(settings.block_topk, _WARPS)
        with T.Kernel(across, T.ceildiv(rows, 32), threads=32 * _WARPS) as (x, y):
            queue = work_queue.Queue(counters, slots, group_rows, piece_rows, columns)
            number = T.alloc_var(T.int32, init=-1)
            first_slot, base = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
            thread = T.get_thread_binding()
            row, index = y * 32 + thread % 32, x * _WARPS + thread // 32
            group = materialize(T.truncdiv(row, group_rows))
            pdl_wait(arch)

            if row < rows and index < settings.block_topk:
                listed_from = materialize(table[row_table.LISTED_FROM, row])
                source, shift = (
                    materialize(table[field, row]) for field in (row_table.SOURCE, row_table.SHIFT)
                )
                block = materialize(chosen[row, index])
                if listed_from >= 0:
                    if paged:
                        rows_before = materialize(T.max(listed_from - group * group_rows, 0))
                        # Listed requests begin at least `listed_rows` apart.
                        rank = T.truncdiv(rows_before + listed_rows - 1, listed_rows)
                        number = T.min(rank, source) * columns + block
                        first_slot = block * group_rows + rows_before
                        base = block_table[source, block]
                    else:
                        number = block + source
                        first_slot = number * group_rows
                        base = block * settings.block_size + shift
            work_queue.append(queue, group, work_queue.List(number, first_slot, base), row, index)

    return hisa_route
