"""The GEMM warps project the tiles. They also copy them, and at the end they make the gates."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize

from ..gates import Gates, in_registers, store_gates
from .exchange import Exchange, find_route, send, store_stats
from .projection import find_places, load_weight, project
from .shape import AMONG_GEMM_WARPS, EARLY_STAGES, THREADS, ready
from .stages import STREAMS_WARP, Sources, Stages, Walk, fetch, is_copying_lane, store_streams


@T.macro
def run(
    stages: Stages,
    walk: Walk,
    exchange: Exchange,
    warp: Expr,
    sources: Sources,
    weight: Buffer,
    gates: Gates,
    rms_eps: Expr,
    new_residual: Buffer,
    stats: Buffer,
) -> None:
    shape = stages.shape
    held = load_weight(stages, walk, warp, weight)
    places, route = find_places(stages, warp), find_route(shape, warp)
    T.cluster_wait()

    for step in T.serial(walk.steps):
        ready(step).sync()
        if is_copying_lane(shape, warp):
            # All stages are free but those of this step and the last.
            first = T.Select(step == 0, EARLY_STAGES, step + shape.stages - 2)
            last = T.min(step + shape.stages - 1, walk.steps)
            if shape.mixing is not None:
                T.tma_store_wait(1)
            for more in T.unroll(last - first, unroll_factor=1):
                fetch(stages, walk, first + more, warp, sources)
        if shape.mixing is None:
            stages.wait(step)
        project(stages, stages.of(step), warp, held, places, exchange.partials)
        AMONG_GEMM_WARPS.sync()
        send(exchange, step, warp, route)
        # Any earlier, it would hold up the messages, which leave the SM by the same way.
        if shape.mixing is not None and warp == STREAMS_WARP and T.shuffle_elect(32):
            store_streams(stages, walk, step, new_residual)

    loaded_gates = in_registers(gates)
    ready(walk.steps).sync()
    if walk.owns_tokens:
        _make_gates(walk, exchange, warp, loaded_gates, rms_eps, stats)
    if shape.mixing is not None and T.shuffle_elect(32):
        T.tma_store_wait(0)


@T.macro
def _make_gates(
    walk: Walk, exchange: Exchange, warp: Expr, gates: Gates, rms_eps: Expr, stats: Buffer
) -> None:
    """A thread for each token that this CTA owns.

    The kernel ends with the last one's, so warp 0 takes that straight from the messages.
    """
    rows, last = walk.shape.form.rows, walk.steps - 1
    projection = T.alloc_local((rows,), T.float32)
    for rounds_done in T.serial(T.Select(warp == 0, 1, T.ceildiv(last, THREADS - 32))):
        earlier = rounds_done * (THREADS - 32) + T.get_thread_binding() - 32
        step = materialize(T.Select(warp == 0, last, T.min(earlier, last)))
        token = materialize(T.cast(walk.token(step, walk.rank), T.int64))
        if warp == 0:
            exchange.wait(last)
            value = store_stats(exchange, walk, last, rms_eps, stats)
            for row in T.unroll(rows):
                projection[row] = T.shfl_sync(value, row)
        elif step < last:
            for row in T.unroll(rows):
                projection[row] = stats[token, row]
        if (step < last or T.get_thread_binding() == 0) and token < walk.tokens:
            store_gates(gates, token, projection)
