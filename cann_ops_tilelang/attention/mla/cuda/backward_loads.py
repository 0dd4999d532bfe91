"""What the backward pass's score teams bring into shared memory: one query, and then its keys."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, l2
from cann_ops_tilelang._cuda.lists import Slot
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, sum_over_lanes
from cann_ops_tilelang.attention.mla.cuda import keys
from cann_ops_tilelang.attention.mla.cuda.backward_cta import (
    P_TEAM,
    SCORE_TEAMS_MEET,
    SCORE_THREADS,
    TEAM_THREADS,
    Shared,
    Work,
)
from cann_ops_tilelang.attention.mla.cuda.keys import ALL_PANELS, LATENT_PANELS, Cache, Heads
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM


@dataclass(frozen=True)
class Producer:
    """The P team fetches the keys, as the dS team has no registers to spare."""

    work: Work
    shared: Shared
    rows: tuple[Expr, ...]  # those of a tile that this thread helps to copy
    next_slots: Buffer  # of those rows in the next tile, which are read a step ahead


@T.macro
def start(
    work: Work, shared: Shared, team: Expr, q: Heads, grad_out: Buffer, out: Buffer
) -> Producer:
    """Start to fetch the heads and the first tile. `compute_deltas` must follow.

    Every read is started before any is awaited, as nothing else runs on the SM yet.
    """
    rows = keys.rows_of_thread(work.shape.keys, TEAM_THREADS)
    producer = Producer(work, shared, rows, T.alloc_local((len(rows),), T.int32))
    for i, row in enumerate(rows):
        producer.next_slots[i] = work.slot(row)
    for source, tile in ((q, shared.q), (Heads(grad_out, None, LATENT_DIM), shared.grad_out)):
        keys.fetch_heads(
            source, work.query, work.first_head, tile, work.shape.heads, SCORE_THREADS, ALL_PANELS
        )
    for row in own_heads(work):
        head = T.min(work.first_head + T.min(row, work.shape.heads - 1), out.shape[1] - 1)
        l2.prefetch(out, (work.query, head, keys.row_lane() * PANEL))
    if work.shape.stages == 2 and team == P_TEAM:
        _fetch_keys(producer, 0)
    return producer


@T.macro
def begin_step(producer: Producer, team: int, step: Expr) -> None:
    """Wait for the step's tile, and start to fetch the next. A single stage is filled only now."""
    stages = producer.work.shape.stages
    if stages == 1:
        SCORE_TEAMS_MEET.sync()
        if team == P_TEAM:
            _fetch_keys(producer, step)
    if team == P_TEAM:
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        producer.work.cores.fence()
    SCORE_TEAMS_MEET.sync()
    if stages == 2 and team == P_TEAM:
        _fetch_keys(producer, step + 1)


@T.macro
def _fetch_keys(producer: Producer, step: Expr) -> None:
    work, rows = producer.work, producer.rows
    if work.has_step(step):
        slots = [materialize(producer.next_slots[i]) for i in range(len(rows))]
        tile = producer.shared.tile(step)
        if work.extra is None:
            keys.fetch(work.cache, [Slot(x, x >= 0) for x in slots], tile, rows, ALL_PANELS)
        else:
            for slot, row in zip(slots, rows, strict=True):
                _fetch_from_either(work.cache, work.extra, slot, tile, row)
        for i, row in enumerate(rows):
            producer.next_slots[i] = work.slot((step + 1) * work.shape.keys + row)


@T.macro
def _fetch_from_either(cache: Cache, extra: Cache, slot: Expr, tile: Tile, row: Expr) -> None:
    """One list follows the other, so a warp diverges only where they meet."""
    if slot < cache.slot_count:
        keys.fetch(cache, [Slot(slot, slot >= 0)], tile, (row,), ALL_PANELS)
    else:
        keys.fetch(extra, [Slot(slot - cache.slot_count, None)], tile, (row,), ALL_PANELS)


def own_heads(work: Work) -> tuple[Expr, ...]:
    """Those that this thread helps to fetch. In a small group, one may lie past the last."""
    return keys.rows_of_thread(work.shape.heads, SCORE_THREADS)


@T.macro
def read_own_vector(tile: Tile, head: Expr, panel: Expr) -> Buffer:
    """A thread that reads only what it has fetched itself needs no barrier."""
    vector = T.alloc_local((VECTOR,), T.bfloat16)
    for i in T.vectorized(VECTOR):
        vector[i] = tile.vectors[tile.panel(panel).vector(head, keys.row_lane()), i]
    return vector


@T.macro
def compute_deltas(work: Work, shared: Shared, out: Buffer) -> None:
    """A head's delta is `out . grad_out`. This waits for the fetches, and ends with a barrier."""
    values = T.alloc_local((LATENT_PANELS, VECTOR), T.bfloat16)
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    for row in own_heads(work):
        if row < work.shape.heads:
            head, delta = work.first_head + row, T.alloc_var(T.float32)
            for panel in T.unroll(LATENT_PANELS):
                for i in T.vectorized(VECTOR):
                    column = panel * PANEL + keys.row_lane() * VECTOR + i
                    values[panel, i] = out[work.query, T.min(head, out.shape[1] - 1), column]
            delta = 0
            for panel in T.unroll(LATENT_PANELS):
                grads = read_own_vector(shared.grad_out, row, panel)
                for i in T.unroll(VECTOR):
                    delta += T.cast(values[panel, i], T.float32) * T.cast(grads[i], T.float32)
            sum_over_lanes(delta, ROW_LANES)
            if keys.row_lane() == 0:
                shared.deltas[row] = T.Select(head < out.shape[1], delta, 0.0)
    work.cores.fence()
    SCORE_TEAMS_MEET.sync()
