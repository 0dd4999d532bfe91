"""The query-major scorer: a CTA holds the queries of a run, and streams its keys past them.

It scores pooled keys, every key of a row that drops no block, and the kept blocks of rows that are
too few to share them. In decoding, a run is one request's rows, and memory bounds the kernel. In
prefill a tile serves many rows, and the tensor cores do.

The CTA's teams take the tiles in turn. Each warp fetches its own 32 keys and moves them to
registers, which frees their stage for the next tile. So nothing in the loop waits for a barrier.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import is_data_centre, l2, tiles
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, follow_previous_kernel, pinned
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import dots, shares
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.plan import (
    STEP_HEADS,
    TABLE_LINES,
    TILE,
    most_run_rows,
)
from cann_ops_tilelang.attention.hisa.cuda.row_table import Rounds
from cann_ops_tilelang.attention.hisa.cuda.shares import Piece

_SLAB = TILE // 2


def runs_program(
    heads: int, dim: int, storage: Storage, settings: Settings, arch: str, name: str
) -> Program:
    """`storage.dim` may be narrower than `dim`. Without pages, `block_table` is not read."""
    all_rows, columns, chunk_rows = T.dynamic("all_rows, columns, chunk_rows")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    values_type, scales_type = storage.parameters()
    # As many as have 128 registers each, or as fit in 99 KiB of shared memory.
    teams = 4 if is_data_centre(arch) else 2
    threads, step_rows = teams * TILE, STEP_HEADS // heads
    most_steps = most_run_rows(heads, arch) // step_rows

    @T.prim_func
    def hisa_score_runs(
        q: T.Tensor((all_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_rows, heads), T.float32),
        first_row: T.int32,
        k: values_type,
        k_scale: scales_type,
        block_table: T.Tensor((requests, table_width), T.int32),
        chosen: T.Tensor((chunk_rows, settings.block_topk or 1), T.int32),
        scores: T.Tensor((score_rows, width), T.float32),
        ctas: T.int32,
        table: T.Tensor((TABLE_LINES, columns), T.int32),
        rows: T.int32,
        stage: T.int32,
        number: T.int32,
        room: T.int32,
        least_pitch: T.int32,
        run_rows: T.int32,
        planned: T.int32,
    ) -> None:
        with T.Kernel(ctas, threads=threads, prelude=l2.PRELUDE, name=name) as cta:
            T.annotate_min_blocks_per_sm(1)
            team = join_team(TILE, teams)
            queries = tiles.operand(most_steps, STEP_HEADS, dim, T.float8_e4m3fn)
            staged = tiles.operand(2, teams * _SLAB, dim, T.float8_e4m3fn)
            head_weights = T.alloc_shared((most_steps * step_rows, heads), T.float32)
            slabs = [T.alloc_fragment((teams * _SLAB, dim), T.float8_e4m3fn) for _ in range(2)]
            products = [tiles.accumulator(teams * _SLAB, STEP_HEADS) for _ in range(2)]
            tile, base, place = (T.alloc_var(T.int32) for _ in range(3))
            next_scale = T.alloc_var(T.float32)
            flat_scores = T.reshape(scores, (score_rows * width,))
            source = _Source(Keys(k, k_scale), storage, settings, block_table, chosen)

            if storage.page_size is not None:
                _prefetch(block_table, cta * threads + T.get_thread_binding())
            if planned == 0:
                follow_previous_kernel(arch)
            rounds = Rounds(rows, stage, number, room, least_pitch, run_rows)
            share = shares.take(table, rounds, cta, ctas)
            while share.remains:
                piece = shares.next_piece(share, step_rows, threads)
                tile = piece.first_tile + team.index
                _fetch_queries(q, weights, first_row, piece, queries, head_weights, threads)
                T.ptx_commit_group()
                policy = pinned(l2.policy(2 * piece.rows <= run_rows))
                follow_previous_kernel(arch)
                base = _look_up(source, piece, tile)
                if tile < piece.end_tile:
                    next_scale = _fetch_keys(source, base, staged, policy)
                T.ptx_commit_group()
                base = _look_up(source, piece, tile + teams)
                T.ptx_wait_group(1)
                tiles.publish(arch)

                first_place = pinned(share.round.offset(piece.first_row) + team.thread)
                while tile < piece.end_tile:
                    _take_keys(staged, slabs)
                    scale = pinned(next_scale)
                    place = first_place + tile * TILE
                    tile += teams
                    if tile < piece.end_tile:
                        next_scale = _fetch_keys(source, base, staged, policy)
                        base = _look_up(source, piece, tile + teams)

                    for step in T.serial(T.ceildiv(piece.rows, step_rows)):
                        dots.start(slabs, queries, step, products, arch)
                        tiles.finish_gemms(arch, *products)
                        for member in tuple(range(step_rows)):
                            row = step * step_rows + member
                            total = dots.sum_heads(products, (head_weights, row), heads, member)
                            if member == 0 or row < piece.rows:
                                flat_scores[place] = total * scale
                            place += share.round.pitch
            follow_previous_kernel(arch)

    return hisa_score_runs


@dataclass(frozen=True)
class _Source:
    keys: Keys
    storage: Storage
    settings: Settings
    block_table: Buffer
    chosen: Buffer


@T.macro
def _prefetch(block_table: Buffer, thread: Expr) -> None:
    """A sector a thread: all of a decoding step's table, whose entries are soon waited for."""
    request = pinned(T.truncdiv(thread * 8, block_table.shape[1]))
    if request < block_table.shape[0]:
        l2.prefetch(block_table, (request, thread * 8 - request * block_table.shape[1]))


def _warp_slot(tile: Expr) -> Expr:
    """The first of this warp's 32 keys. They lie in one block."""
    return tile * TILE + T.get_thread_binding() % TILE // 32 * 32


@T.macro
def _look_up(source: _Source, piece: Piece, tile: Expr) -> Expr:
    """The base of this lane's key. Any tile is safe to ask for."""
    size, block_topk = source.settings.block_size, source.settings.block_topk
    page_size = source.storage.page_size
    position = T.alloc_var(T.int32)
    position = _warp_slot(tile)
    if page_size == 1:
        position += T.get_thread_binding() % 32
    elif block_topk is not None:  # noqa: SIM102, known when tracing
        if piece.scattered:
            index = pinned(T.min(position // size, block_topk - 1))
            position = source.chosen[piece.first_row, index] * size + position % size
    if page_size is None:
        position += piece.origin
    else:
        entry = pinned(T.min(position // page_size, source.block_table.shape[1] - 1))
        position = source.block_table[piece.origin, entry]
    return position


@T.macro
def _fetch_keys(source: _Source, base: Expr, staged: Buffer, policy: Expr) -> Expr:
    """Start to copy the warp's keys, so that lane `i` ends with the score of key `i`.

    Returns that key's factor.
    """
    keys, page_size = source.keys, source.storage.page_size
    across = int(staged.shape[2]) // 16
    lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
    column = lane % across * 16
    first = 0 if page_size is None else _warp_slot(0) % page_size
    for sweep in tuple(range(across)):
        key = sweep * (32 // across) + lane // across
        if page_size == 1:
            index = keys.index(pinned(T.shfl_sync(base, key)), 0)
        else:
            index = keys.index(base, first + key)
        slab, row = dots.row_of_lane(key)
        keys.fetch(index, staged, (slab, warp * 16 + row, column), policy)
    return keys.scale(base, 0 if page_size == 1 else first + lane)


@T.macro
def _take_keys(staged: Buffer, slabs: Sequence[Buffer]) -> None:
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    T.sync_warp()
    for s, slab in enumerate(slabs):
        T.copy(staged[s, :, :], slab)
    T.sync_warp()


@T.macro
def _fetch_queries(
    q: Buffer,
    weights: Buffer,
    first_row: Expr,
    piece: Piece,
    queries: Buffer,
    head_weights: Buffer,
    threads: int,
) -> None:
    heads, across = int(q.shape[1]), int(q.shape[2]) // 16
    thread = T.get_thread_binding()
    row = pinned(first_row + piece.first_row)
    head = T.alloc_var(T.int32)
    head = thread // across
    while head < piece.rows * heads:
        column = thread % across * 16
        index = row + head // heads, head % heads, column
        place = head // STEP_HEADS, head % STEP_HEADS, column
        tiles.fetch_elements(q, index, queries, place, 16, None)
        head += threads // across
    member, first_head = thread * 4 // heads, thread * 4 % heads
    if member < piece.rows:
        index = row + member, first_head
        tiles.fetch_elements(weights, index, head_weights, (member, first_head), 4, None)
