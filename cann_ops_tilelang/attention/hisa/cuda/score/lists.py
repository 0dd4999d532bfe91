"""Scores the kept blocks of many rows that have the same keys, key-major.

    scores[m, i * block_size + j] = score(m, key j of block b)    for each entry (m, i) of list b

The kernel is persistent. A team draws a work item from `work_queue`, holds that block's keys, and
streams the listed rows' queries past them. `key_major` has the pipeline, and `dots` the score.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.score import dots, key_major, work_queue
from cann_ops_tilelang.attention.hisa.cuda.shapes import MAX_ITEM_ROWS


def lists_program(heads: int, dim: int, storage: Storage, tile: int, arch: str) -> Program:
    all_rows, chunk_rows, width = T.dynamic("all_rows, chunk_rows, width")
    values_type, scales_type = storage.parameters()
    queue_count, counter_count, entry_count = T.dynamic("queue_count, counter_count, entry_count")
    shape = key_major.Shape.of(heads, tile, arch)

    @T.prim_func
    def hisa_score_lists(
        q: T.Tensor((all_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_rows, heads), T.float32),
        first_row: T.int32,
        k: values_type(),
        k_scale: scales_type(),
        scores: T.Tensor((chunk_rows, width), T.float32),
        sms: T.int32,
        counters: T.Tensor((queue_count, counter_count), T.int32),
        entries: T.Tensor((queue_count, entry_count), T.int32),
        queue_rows: T.int32,
        item_rows: T.int32,
        regions: T.int32,
    ) -> None:
        ctas = sms * shape.sm_ctas
        with T.Kernel(ctas, threads=shape.threads, prelude=dots.PRELUDE) as cta:
            scorer = key_major.allocate(scores, q, weights, Keys(k, k_scale), shape)
            queues = work_queue.Queues(counters, entries, queue_rows, item_rows, regions)
            next_ticket = T.alloc_shared((shape.teams,), T.int32)
            ticket = T.alloc_var(T.int32)
            team, teams = scorer.team, ctas * shape.teams

            pdl_wait(arch)
            items = work_queue.count_items(queues)
            ticket = team.index * ctas + cta
            while ticket < work_queue.count_tickets(items, teams):
                item = work_queue.item_of(queues, ticket, items, teams)
                # The shuffle tells the compiler that the count is uniform.
                count = materialize(T.shfl_sync(item.count, 0))
                if count > 0:
                    scale = key_major.fetch_keys(scorer, item.base)
                    if team.thread < MAX_ITEM_ROWS:
                        row, index = work_queue.read_entry(queues, item, team.thread)
                        offset = row * width + index * tile
                        key_major.set_entry(scorer, team.thread, first_row + row, offset)
                    key_major.score(scorer, count, scale)
                if team.thread == 0:
                    next_ticket[team.index] = work_queue.draw_ticket(queues, teams)
                team.sync()
                ticket = next_ticket[team.index]
                team.sync()

    return hisa_score_lists
