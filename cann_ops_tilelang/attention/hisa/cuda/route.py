"""Turns "the key tiles that each row needs" into "the rows that each key tile serves"."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import follow_previous_kernel
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import work_queue
from cann_ops_tilelang.attention.hisa.cuda.geometry import Chunk, load_window

_WARPS = 8


def route_program(settings: Settings, arch: str, *, coarse: bool) -> Program:
    """Lists rows by pooled tile for the coarse stage, or by kept block for the fine one."""
    all_rows, chunk_rows = T.dynamic("all_rows, chunk_rows")
    groups, counter_count, slot_count = T.dynamic("groups, counter_count, slot_count")

    @T.prim_func
    def hisa_route(
        window_start: T.Tensor((all_rows,), T.int32),
        window_end: T.Tensor((all_rows,), T.int32),
        keys: T.int32,
        first_row: T.int32,
        rows: T.int32,
        chosen: T.Tensor((chunk_rows, settings.block_topk), T.int32),
        counters: T.Tensor((2, groups, counter_count), T.int32),
        slots: T.Tensor((groups, slot_count), T.int32),
        group_rows: T.int32,
        piece_rows: T.int32,
        half: T.int32,
        tiles: T.int32,
    ) -> None:
        chunk = Chunk(window_start, window_end, keys, first_row, rows)
        # A warp takes one index among the tiles of 32 rows.
        across = T.ceildiv(tiles if coarse else T.min(tiles, settings.block_topk), _WARPS)
        down = T.ceildiv(rows, 32)
        name = "hisa_route_blocks" if coarse else "hisa_route_tokens"
        with T.Kernel(across, down, threads=32 * _WARPS, name=name) as (x, y):
            follow_previous_kernel(arch)
            queue = work_queue.Queue(counters, slots, group_rows, piece_rows, half, tiles)
            tile = T.alloc_var(T.int32, init=-1)
            thread = T.get_thread_binding()
            row = y * 32 + thread % 32
            index = x * _WARPS + thread // 32

            if row < rows:
                window = load_window(chunk, row, settings)
                if coarse:
                    if window.drops_blocks and index < window.pooled_tiles:
                        tile = window.first_pooled_tile + index
                elif window.drops_tokens and index < window.kept_blocks:
                    tile = window.kept_block(chosen, row, index)
            work_queue.append(queue, row, tile, index)
            work_queue.clear_other_half(
                queue, (y * across + x) * 32 * _WARPS + thread, down * across * 32 * _WARPS
            )

    return hisa_route
