"""The teacher's denominators, for a call without `lse`. Over the keys s of each row's window:

    shifts[t, j] = -log2(sum_s 2^(scale * teacher_q[t, j] . teacher_k[s]))

A CTA holds one head of two row groups, and their keys stream past, as `streams.py` shows.
"""

import functools

import tilelang.language as T

from cann_ops_tilelang._cuda import softmax, tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    max_over_lanes,
    pdl_wait,
    sum_over_lanes,
)
from cann_ops_tilelang._cuda.softmax import INFINITY, max_or_zero
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.indexer_loss.dense.cuda import groups, streams
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.groups import FIRST_TILE, HEIGHT, TILES
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.head_sums import Heads
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.plan import GROUP_ROWS, THREADS, TILE_KEYS
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.streams import (
    DOTS,
    HELD_STEPS,
    OCTETS,
    STEP_ROWS,
    Stage,
    Stream,
    uniform,
)


def teacher_lse_program(dim: int, arch: str) -> Program:
    rows, keys, heads, key_heads, all_groups = T.dynamic("rows, keys, heads, key_heads, all_groups")

    @T.prim_func
    def indexer_loss_dense_teacher_lse(
        teacher_q: streams.parameter("teacher_q", rows, heads, dim),
        teacher_k: streams.parameter("teacher_k", keys, key_heads, dim),
        scale: T.float32,
        starts: T.Tensor((rows,), T.int32),
        ends: T.Tensor((rows,), T.int32),
        table: groups.table_parameter(),
        state: groups.state_parameter(),
        shifts: T.Tensor((all_groups, heads, GROUP_ROWS), T.float32),
    ) -> None:
        pairs = T.ceildiv(all_groups, 2)
        with T.Kernel(heads, pairs, threads=THREADS, prelude=streams.PRELUDE) as (head, y):
            T.annotate_min_blocks_per_sm(1)
            softmax.fast_exponentials()
            held, dots = T.alloc_local((dim // 2,), T.bfloat16), T.alloc_local((DOTS,), T.float32)
            row_max, partial_sum = T.alloc_local((2,), T.float32), T.alloc_local((2,), T.float32)
            ring = streams.allocate(arch)
            pdl_wait(arch)
            # The last rows usually see the most keys, so they go first.
            first_group = 2 * (pairs - 1 - y)
            group, height = first_group + ring.warpgroup, uniform(state[HEIGHT])
            first_key, key_steps = _span(table, first_group)
            own_windows = [
                groups.window_of(groups.Windows(starts, ends, keys), group * height + row)
                for row in map(ring.own_row, HALVES)
            ]
            teacher = Heads(teacher_q, teacher_k, shifts)
            key_head = materialize(T.truncdiv(head, T.truncdiv(heads, key_heads)))
            queries = first_group * height, head
            load = functools.partial(_load, teacher, queries, height, (first_key, key_head))
            stream = Stream(ring, HELD_STEPS + key_steps, streams.panels_of(teacher_q), load)
            for half in HALVES:
                row_max[half] = -INFINITY
                partial_sum[half] = 0
            if key_steps > 0:
                streams.start(stream)
                streams.hold(stream, 0, held)
                for step in T.serial(HELD_STEPS, stream.steps):
                    streams.dot_products(stream, step, streams.wait(stream, step), held, dots)
                    streams.release(stream, step)
                    _mask(dots, own_windows, first_key + (step - HELD_STEPS) * STEP_ROWS)
                    _add_up(dots, scale, row_max, partial_sum)
            for half in HALVES:
                shift = _shift(row_max[half], partial_sum[half])
                if group < all_groups and tiles.is_first_in_quad():
                    shifts[group, head, ring.own_row(half)] = shift
            streams.close(ring)

    return indexer_loss_dense_teacher_lse


@T.macro
def _span(table: Buffer, first_group: Expr) -> tuple[Expr, Expr]:
    """The first key of two groups' tiles, and the steps to their last."""
    firsts = [table[FIRST_TILE, first_group + n] for n in (0, 1)]
    counts = [table[TILES, first_group + n] for n in (0, 1)]
    # A group without tiles starts at the end of the keys.
    first = uniform(T.min(*firsts))
    end = T.max(*(T.Select(counts[n] > 0, firsts[n] + counts[n], 0) for n in (0, 1)))
    return first * TILE_KEYS, uniform(T.max(end - first, 0) * (TILE_KEYS // STEP_ROWS))


@T.macro
def _load(
    teacher: Heads,
    first_query: tuple[Expr, Expr],
    height: Expr,
    first_key: tuple[Expr, Expr],
    step: Expr,
    stage: Stage,
) -> None:
    """Each first is a row and a head."""
    if step < HELD_STEPS:
        streams.copy_rows(stage, teacher.q, first_query[0] + step * height, first_query[1])
    else:
        key = first_key[0] + (step - HELD_STEPS) * STEP_ROWS
        streams.copy_rows(stage, teacher.k, key, first_key[1])


@T.macro
def _mask(dots: Buffer, own_windows: list[tuple[Expr, Expr]], first_key: Expr) -> None:
    for half, (start, end) in enumerate(own_windows):
        if start > first_key or end < first_key + STEP_ROWS:
            low, high = (materialize(x - first_key - tiles.own_column(0)) for x in (start, end))
            for octet in T.unroll(OCTETS):
                for i in (0, 1):
                    at, sees = (
                        register(half, octet, i),
                        low <= 8 * octet + i and 8 * octet + i < high,
                    )
                    dots[at] = T.Select(sees, dots[at], -INFINITY)


@T.macro
def _add_up(dots: Buffer, scale: Expr, row_max: Buffer, partial_sum: Buffer) -> None:
    """Each thread keeps the maximum of its own columns' logits, so this needs no shuffle."""
    for half in HALVES:
        highest, total = T.alloc_var(T.float32), T.alloc_var(T.float32)
        highest = -INFINITY
        for octet in T.unroll(OCTETS):
            for i in (0, 1):
                highest = T.max(highest, dots[register(half, octet, i)])
        highest = T.max(highest * scale, row_max[half])
        origin = materialize(max_or_zero(highest))
        total = 0
        for octet in T.unroll(OCTETS):
            for i in (0, 1):
                total += T.exp2(T.fma(dots[register(half, octet, i)], scale, -origin))
        partial_sum[half] = T.fma(partial_sum[half], T.exp2(row_max[half] - origin), total)
        row_max[half] = highest


@T.macro
def _shift(own_max: Expr, own_sum: Expr) -> Expr:
    highest, total = T.alloc_var(T.float32), T.alloc_var(T.float32)
    highest = own_max
    max_over_lanes(highest, 4)
    total = own_sum * T.exp2(own_max - max_or_zero(highest))
    sum_over_lanes(total, 4)
    return materialize(-highest - T.log2(total))
