"""The first walk: a query's scores, its loss, and the loss's gradient by the scores.

    I = relu(K Q^T) weights        log_predicted = I - logsumexp(I)        p = target / sum(target)
    loss = row_weight * sum(p * (log p - log_predicted))
    G = row_weight * (exp(log_predicted) - p)

The keys are the GEMM's rows, so the sum over the heads stays within a quad. A warp moves the keys
that it has gathered on to its registers. So the walk has no barrier, and both stages are in flight.

The scores wait in the workspace, which L2 holds, until their log-sum-exp is known, and G then
replaces them. In shared memory, room for the longest list would cost a third of the CTAs on an SM.
"""

import operator

import tilelang.language as T

from cann_ops_tilelang._cuda import lists, mma, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, fold, lane_index, materialize
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.cta import (
    STAGES,
    Cta,
    fetch_tile,
    over_cta,
    own_rows,
    start_walk,
)
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.plan import THREADS, TILE_KEYS

_READS_IN_FLIGHT = 4
# A running maximum starts here, because -inf would give NaN beside a skipped key's.
_LOWEST = T.float32(-3.4e38)


@T.macro
def run(cta: Cta, source: lists.Lists, target: Buffer, factor: Expr, row_losses: Buffer) -> Expr:
    """Returns the tiles up to the list's last key, or 0 if the row does not count."""
    halved_weights = T.alloc_local((cta.form.heads // 8, 2), T.float32)
    for octet in T.unroll(cta.form.heads // 8):
        for i in T.unroll(2):
            halved_weights[octet, i] = cta.weight(tiles.own_column(octet, i)) * 0.5
    total, end = _list_slots(cta, source, target)
    count = materialize(T.Select((total != 0) & (factor != 0), end, 0))
    row_max, row_sum = _score(cta, count, halved_weights)
    loss = _compare(cta, count, row_max, materialize(T.log(row_sum)), target, total, factor)
    if T.get_thread_binding() == 0:
        row_losses[cta.query] = T.Select(count > 0, factor * loss, 0.0)
    return count


def _positions(sweep: Expr) -> list[Expr]:
    first = sweep * _READS_IN_FLIGHT * THREADS + T.get_thread_binding()
    return [first + n * THREADS for n in range(_READS_IN_FLIGHT)]


def _read(source: Buffer, row: Expr, position: Expr, end: Expr, otherwise: Expr) -> Expr:
    return materialize(T.if_then_else(position < end, source[row, position], otherwise))


@T.macro
def _list_slots(cta: Cta, source: lists.Lists, target: Buffer) -> tuple[Expr, Expr]:
    """Write the row's slots. Returns the sum of its target, and the tiles up to its last key."""
    offset, width = lists.offset_of(source, cta.query), cta.slots.shape[1]
    total, end = T.alloc_var(T.float32), T.alloc_var(T.int32)
    total = 0
    end = 0
    for sweep in T.serial(T.ceildiv(width, _READS_IN_FLIGHT * THREADS)):
        positions = _positions(sweep)
        indices = [materialize(source.index(cta.query, at)) for at in positions]
        masses = [_read(target, cta.query, at, source.entries, 0.0) for at in positions]
        for position, index, mass in zip(positions, indices, masses, strict=True):
            slot = source.slot(index, offset)
            if position < width:
                number = T.cast(slot.number, T.int32)
                cta.slots[cta.row, position] = T.Select(slot.exists, number, -1)
            total += T.Select(slot.exists, mass, 0.0)
            end = T.Select(slot.exists, position // TILE_KEYS + 1, end)
    return over_cta(total, operator.add), over_cta(end, T.max)


@T.macro
def _score(cta: Cta, count: Expr, halved_weights: Buffer) -> tuple[Expr, Expr]:
    """Write the scores, with -inf for skipped keys. Returns their softmax's maximum and sum."""
    keys = T.alloc_local((cta.form.dim // 2,), T.bfloat16)
    dots = T.alloc_local((cta.form.heads // 2,), T.float32)
    own_max, own_sum = T.alloc_var(T.float32), T.alloc_var(T.float32)
    # Two lanes of a quad end up with each of its two keys.
    key = tiles.own_row(lane_index() % 2)
    own_max = _LOWEST
    own_sum = 0
    walk = start_walk(cta, count, ahead=STAGES)
    for number in T.unroll(STAGES):
        fetch_tile(walk, number)
        T.ptx_commit_group()
    for number in T.serial(count):
        T.ptx_wait_group(STAGES - 1)
        T.sync_warp()
        mma.ldmatrix_a(own_rows(cta.tile(number)), keys)
        exists = materialize(cta.slot(number, key)) >= 0
        T.sync_warp()
        cta.cores.gemm(keys, cta.q, dots, cta.form.dim)
        fetch_tile(walk, number + STAGES)
        T.ptx_commit_group()
        cta.cores.wait(dots)
        score = materialize(T.Select(exists, _sum_over_heads(dots, halved_weights), -INFINITY))
        if lane_index() % 4 < 2:
            cta.scores[cta.row, number * TILE_KEYS + key] = score
        new_max = materialize(T.max(own_max, score))
        own_sum = own_sum * T.exp(own_max - new_max) + T.exp(score - new_max)
        own_max = new_max
    row_max = over_cta(own_max, T.max)
    return row_max, over_cta(own_sum * T.exp(own_max - row_max) * 0.5, operator.add)


@T.macro
def _sum_over_heads(dots: Buffer, halved_weights: Buffer) -> Expr:
    """The score of this thread's upper row in even lanes, and of its lower row in odd ones.

    ReLU is `(x + |x|) / 2`, because a maximum would drop a NaN.
    """
    sums = T.alloc_local((2,), T.float32)
    for half in HALVES:
        sums[half] = 0
        for octet in T.unroll(halved_weights.shape[0]):
            for i in T.unroll(2):
                dot = dots[register(half, octet, i)]
                sums[half] += (dot + T.abs(dot)) * halved_weights[octet, i]
    pair = materialize(fold(sums[0], sums[1], lane_index(), 1))
    return materialize(pair + T.shfl_xor(pair, 2))


@T.macro
def _compare(
    cta: Cta, count: Expr, row_max: Expr, log_sum: Expr, target: Buffer, total: Expr, factor: Expr
) -> Expr:
    """Replace the scores by G, and return the row's KL divergence. It ends with a barrier."""
    loss, end = T.alloc_var(T.float32), count * TILE_KEYS
    loss = 0
    for sweep in T.serial(T.ceildiv(end, _READS_IN_FLIGHT * THREADS)):
        positions = _positions(sweep)
        scores = [_read(cta.scores, cta.row, at, end, -INFINITY) for at in positions]
        masses = [_read(target, cta.query, at, target.shape[1], 0.0) for at in positions]
        for position, score, mass in zip(positions, scores, masses, strict=True):
            p = materialize(T.Select(score == -INFINITY, 0.0, mass / total))
            log_predicted = materialize(score - row_max - log_sum)
            loss += T.Select(p == 0, 0.0, p * (T.log(p) - log_predicted))
            if position < end:
                cta.scores[cta.row, position] = factor * (T.exp(log_predicted) - p)
    return over_cta(loss, operator.add)
