"""Scores the kept blocks of many rows that share their keys, key-major. See `work_queue`."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.cuda import dots, key_major, work_queue
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.shapes import MAX_PIECE_ROWS


def lists_program(heads: int, dim: int, storage: Storage, tile: int, arch: str) -> Program:
    all_rows, chunk_rows, width = T.dynamic("all_rows, chunk_rows, width")
    values_type, scales_type = storage.parameters()
    groups, counter_count, slot_count = T.dynamic("groups, counter_count, slot_count")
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
        counters: T.Tensor((groups, counter_count), T.int32),
        slots: T.Tensor((groups, slot_count), T.int32),
        group_rows: T.int32,
        piece_rows: T.int32,
        columns: T.int32,
    ) -> None:
        ctas = sms * shape.sm_ctas
        with T.Kernel(ctas, threads=shape.threads, prelude=dots.PRELUDE) as cta:
            scorer = key_major.allocate(scores, q, weights, Keys(k, k_scale), shape)
            queue = work_queue.Queue(counters, slots, group_rows, piece_rows, columns)
            next_ticket = T.alloc_shared((shape.teams,), T.int32)
            ticket = T.alloc_var(T.int32)
            team, teams = scorer.team, ctas * shape.teams

            pdl_wait(arch)
            pieces = work_queue.count_pieces(queue)
            ticket = team.index * ctas + cta
            while ticket < work_queue.count_tickets(pieces, teams):
                task = work_queue.redeem(queue, ticket, pieces, teams)
                # The shuffle tells the compiler that the count is uniform.
                count = materialize(T.shfl_sync(task.count, 0))
                if count > 0:
                    scale = key_major.fetch_keys(scorer, task.base)
                    if team.thread < MAX_PIECE_ROWS:
                        row, index = work_queue.read_entry(queue, task, team.thread)
                        offset = row * width + index * tile
                        key_major.enter(scorer, team.thread, first_row + row, offset)
                    key_major.score(scorer, count, scale)
                if team.thread == 0:
                    next_ticket[team.index] = work_queue.draw_ticket(queue, teams)
                team.sync()
                ticket = next_ticket[team.index]
                team.sync()

    return hisa_score_lists
