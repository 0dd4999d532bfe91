"""Turns "the blocks that each row kept" into "the rows that kept each block".

    list[b] = [(m, i) for every listed row m and index i with chosen[m, i] == b], in any order

Without pages, two neighbouring sequences may each have a block in the same cell of the grid. So a
list's number is its block's plus its sequence's, and each list has a region of its own.

With pages, every request begins at block 0. Each has its own range of list numbers, and the lists
of all requests for block `b` lie in region `b`, each at the offset of its request's rows.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.score import work_queue
from cann_ops_tilelang.attention.hisa.cuda.shapes import TABLE_LINES

_WARPS = 8


def route_program(settings: Settings, paged: bool, arch: str) -> Program:
    table_rows, chunk_rows = T.dynamic("table_rows, chunk_rows")
    requests, table_width = T.dynamic("requests, table_width")
    queue_count, counter_count, entry_count = T.dynamic("queue_count, counter_count, entry_count")

    @T.prim_func
    def hisa_route(
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        min_listed_rows: T.int32,
        block_table: T.Tensor((requests, table_width), T.int32),
        chosen: T.Tensor((chunk_rows, settings.block_topk), T.int32),
        counters: T.Tensor((queue_count, counter_count), T.int32),
        entries: T.Tensor((queue_count, entry_count), T.int32),
        queue_rows: T.int32,
        item_rows: T.int32,
        regions: T.int32,
    ) -> None:
        # A warp takes the `index`-th kept block of each of 32 rows.
        across = T.ceildiv(settings.block_topk, _WARPS)
        with T.Kernel(across, T.ceildiv(rows, 32), threads=32 * _WARPS) as (x, y):
            queues = work_queue.Queues(counters, entries, queue_rows, item_rows, regions)
            number = T.alloc_var(T.int32, init=-1)
            first_entry, base = T.alloc_var(T.int32, init=0), T.alloc_var(T.int32, init=0)
            thread = T.get_thread_binding()
            row, index = y * 32 + thread % 32, x * _WARPS + thread // 32
            queue = materialize(T.truncdiv(row, queue_rows))
            pdl_wait(arch)

            if row < rows and index < settings.block_topk:
                listed_from = materialize(table[row_table.LISTED_FROM, row])
                source, shift = (
                    materialize(table[field, row]) for field in (row_table.SOURCE, row_table.SHIFT)
                )
                block = materialize(chosen[row, index])
                if listed_from >= 0:
                    if paged:
                        rows_before = materialize(T.max(listed_from - queue * queue_rows, 0))
                        # Listed requests begin at least `min_listed_rows` rows apart, so no two
                        # in a queue get the same rank.
                        rank = T.truncdiv(rows_before + min_listed_rows - 1, min_listed_rows)
                        number = T.min(rank, source) * regions + block
                        first_entry = block * queue_rows + rows_before
                        base = block_table[source, block]
                    else:
                        number = block + source
                        first_entry = number * queue_rows
                        base = block * settings.block_size + shift
            target = work_queue.List(number, first_entry, base)
            work_queue.append(queues, queue, target, row, index)

    return hisa_route
