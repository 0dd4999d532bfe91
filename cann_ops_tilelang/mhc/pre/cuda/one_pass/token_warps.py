"""The token warps do all that runs along the channels. A warp, or half of one, has a token."""

import math
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import hoisting
from cann_ops_tilelang._cuda.panels import PANEL, table
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize, sum_over_lanes
from cann_ops_tilelang.mhc.post.cuda.forward import new_stream

from ..gates import Gates, inverse_rms, pre_of
from .exchange import Exchange, receive_x_squares, send_x_squares, store_stats, sum_by_lanes
from .pairs import BOTH, pack, unpack
from .shape import AMONG_TOKEN_WARPS, STREAMS, THREADS, WARPS, Shape, ready
from .stages import COMB, POST, PRE, Sources, Stages, Walk, fetch, is_copying_lane, swizzled


@dataclass(frozen=True)
class _Share:
    """A thread's part of a row: `vectors` of `width` words, which neighbouring lanes interleave."""

    shape: Shape
    slot: Expr

    @property
    def width(self) -> int:
        return math.gcd(self.shape.slice // 2 // self.shape.lanes, 4)

    @property
    def vectors(self) -> int:
        return self.shape.slice // 2 // self.shape.lanes // self.width

    @property
    def holds_norm_weight(self) -> bool:
        return self.shape.token_registers >= (96 if self.shape.mixing is None else 104)

    def word(self, vector: Expr) -> Expr:
        return (vector * self.shape.lanes + lane_index() % self.shape.lanes) * self.width

    @property
    def first(self) -> Expr:
        """Where its first vector lies in a stage, in such vectors."""
        panel, word = self.word(0) // (PANEL // 2), self.word(0) % (PANEL // 2)
        place = panel * self.shape.panel_words + 4 * swizzled(self.slot, word // 4) + word % 4
        return place // self.width

    def place(self, first: Expr, row: Expr, vector: Expr) -> Expr:
        """The first word of any of them, from what `_first_in` gave."""
        shape = self.shape
        panel = row * shape.panels + vector * (shape.lanes * self.width // (PANEL // 2))
        return first * self.width + panel * shape.panel_words


def _first_in(share: _Share, stage: Expr) -> Expr:
    return materialize(stage * (share.shape.stage_words // share.width) + share.first)


@T.macro
def run(
    stages: Stages,
    walk: Walk,
    exchange: Exchange,
    warp: Expr,
    sources: Sources,
    gates: Gates,
    norm_weight: Buffer,
    rms_eps: Expr,
    new_x: Buffer,
    stats: Buffer,
) -> None:
    shape, lane = stages.shape, lane_index()
    share = _Share(shape, warp * (32 // shape.lanes) + lane // shape.lanes)
    if is_copying_lane(shape, warp):
        fetch(stages, walk, 0, warp, sources)
    terms = _load_terms(gates)
    norm_slice = _load_norm_slice(walk, share, norm_weight) if shape.form.has_norm else None
    AMONG_TOKEN_WARPS.sync()
    # The second tile queues behind the weight, which is needed first.
    if walk.steps > 1 and is_copying_lane(shape, warp):
        fetch(stages, walk, 1, warp, sources)
    x, previous_x = (T.alloc_local((share.vectors, share.width), T.uint32) for _ in range(2))
    squares = T.alloc_var(T.float32)
    T.cluster_wait()

    for step in T.serial(-2, walk.steps):
        if step >= 0:
            stage = materialize(stages.of(step))
            exchange.wait(step)
            if shape.form.given_pre:
                pre = _load_gate(stages, stage, share, PRE)
            else:
                pre = _pre(exchange, step, share, terms, gates.eps, rms_eps)
            _collapse(stages, stage, share, pre, x)
            # The warps take turns, so that each has time to catch up.
            if step % WARPS == warp and walk.owns_tokens and step < walk.steps - 1:
                hoisting.stop()
                store_stats(exchange, walk, step, rms_eps, stats)
        # The GEMM warps should get their tile early, but a mix needs the registers of one `x`.
        if shape.mixing is None:
            _hand_over(stages, walk, step + 2, share)
        if step >= 0:
            if shape.form.has_norm:
                previous_squares = receive_x_squares(exchange, step - 1, share.slot)
                squares = _squares(x)
                sum_over_lanes(squares, shape.lanes)
                normed = _normalize(share, previous_x, previous_squares, rms_eps, norm_slice)
                send_x_squares(exchange, step, warp, share.slot, squares)
                _store(walk, step - 1, share, normed, new_x)
                for vector in T.unroll(share.vectors):
                    for i in T.unroll(share.width):
                        previous_x[vector, i] = x[vector, i]
            else:
                _store(walk, step, share, x, new_x)
        if shape.mixing is not None:
            _hand_over(stages, walk, step + 2, share)

    if shape.form.has_norm:
        last_squares = receive_x_squares(exchange, walk.steps - 1, share.slot)
        last_x = _normalize(share, previous_x, last_squares, rms_eps, norm_slice)
        _store(walk, walk.steps - 1, share, last_x, new_x)


@T.macro
def _hand_over(stages: Stages, walk: Walk, step: Expr, share: _Share) -> None:
    mixing = stages.shape.mixing
    if mixing is not None and step < walk.steps:
        stages.wait(step)
        _mix(stages, materialize(stages.of(step)), share, mixing.mixes)
        T.fence_proxy_async()
    # One step past the last, it says that the `stats` are stored.
    if step <= walk.steps:
        ready(step).arrive()


@T.macro
def _load_terms(gates: Gates) -> Buffer:
    """`bias`, and then the scale of `pre`. Loading all of it brings it near for the other gates."""
    rows, row = int(gates.bias.shape[0]), T.get_thread_binding() - (2 * THREADS - 32)
    terms = table((rows + 1,), T.float32)
    if row >= 0 and row <= rows:
        terms[row] = T.if_then_else(row < rows, gates.bias[row], gates.scale[0])
    return terms


@T.macro
def _load_norm_slice(walk: Walk, share: _Share, norm_weight: Buffer) -> Buffer:
    """In FP32: this thread's share if it has the registers, or else all in shared memory."""
    shape, thread = walk.shape, T.get_thread_binding() % THREADS
    pair = T.alloc_local((2,), norm_weight.dtype)
    if share.holds_norm_weight:
        weights = T.alloc_local((share.vectors, 2 * share.width), T.float32)
        for vector in T.unroll(share.vectors):
            for word in T.unroll(share.width):
                for i in T.vectorized(2):
                    pair[i] = norm_weight[walk.first_channel + 2 * (share.word(vector) + word) + i]
                for i in T.unroll(2):
                    weights[vector, 2 * word + i] = pair[i]
    else:
        weights = table((shape.slice,), T.float32)
        if 2 * thread < shape.slice:
            for i in T.vectorized(2):
                pair[i] = norm_weight[walk.first_channel + 2 * thread + i]
            for i in T.vectorized(2):
                weights[2 * thread + i] = pair[i]
    return weights


@T.macro
def _load_gate(stages: Stages, stage: Expr, share: _Share, gate: tuple[int, int]) -> Buffer:
    words = T.alloc_local((gate[1],), T.uint32)
    values = T.alloc_local((gate[1],), T.float32)
    for i in T.vectorized(gate[1]):
        words[i] = stages.words[stages.gate(stage, share.slot, gate) + i]
    for i in T.unroll(gate[1]):
        values[i] = T.call_extern(T.float32, "__uint_as_float", words[i])
    return values


@T.macro
def _load_rows(stages: Stages, share: _Share, first: Expr, vector: Expr, words: Buffer) -> None:
    for row in T.unroll(words.shape[0]):
        for i in T.vectorized(share.width):
            words[row, i] = stages.words[share.place(first, row, vector) + i]


@T.macro
def _mix(stages: Stages, stage: Expr, share: _Share, mixes: bool) -> None:
    """`mhc_post`, in place."""
    post = _load_gate(stages, stage, share, POST)
    comb = _load_gate(stages, stage, share, COMB) if mixes else None
    old = T.alloc_local((STREAMS + 1, share.width), T.uint32)
    mixed = T.alloc_local((STREAMS, share.width), T.uint32)
    first = _first_in(share, stage)
    for vector in T.unroll(share.vectors):
        _load_rows(stages, share, first, vector, old)
        for i in T.unroll(share.width):
            for target in tuple(range(STREAMS)):
                mixed[target, i] = pack(*(_mixed(old, i, h, post, comb, target) for h in BOTH))
        for row in T.unroll(STREAMS):
            for i in T.vectorized(share.width):
                stages.words[share.place(first, row, vector) + i] = mixed[row, i]


def _mixed(old: Buffer, word: Expr, which: int, post: Buffer, comb: Buffer, target: int) -> Expr:
    *streams, x = (unpack(old[row, word], which) for row in range(STREAMS + 1))
    column = [] if comb is None else [comb[row * STREAMS + target] for row in range(STREAMS)]
    return new_stream(target, x, streams, post[target], column)


@T.macro
def _pre(
    exchange: Exchange, step: Expr, share: _Share, terms: Buffer, eps: Expr, rms_eps: Expr
) -> Buffer:
    """Each lane works out one of the four values, and then gets all."""
    dot = sum_by_lanes(exchange, step, exchange.dot_place(share.slot, lane_index() % STREAMS))
    squares = sum_by_lanes(exchange, step, exchange.squares_place(share.slot))
    inverse = inverse_rms(squares, STREAMS * share.shape.channels, rms_eps)
    own = materialize(
        pre_of(dot * inverse, terms[share.shape.form.rows], terms[lane_index() % STREAMS], eps)
    )
    pre = T.alloc_local((STREAMS,), T.float32)
    for i in T.unroll(STREAMS):
        pre[i] = T.shfl_sync(own, i, STREAMS)
    return pre


@T.macro
def _collapse(stages: Stages, stage: Expr, share: _Share, pre: Buffer, x: Buffer) -> None:
    words = T.alloc_local((STREAMS, share.width), T.uint32)
    sums = T.alloc_local((2,), T.float32)
    first = _first_in(share, stage)
    for vector in T.unroll(share.vectors):
        _load_rows(stages, share, first, vector, words)
        for i in T.unroll(share.width):
            for which in BOTH:
                sums[which] = pre[0] * unpack(words[0, i], which)
                for stream in T.unroll(1, STREAMS):
                    sums[which] = T.fma(pre[stream], unpack(words[stream, i], which), sums[which])
            x[vector, i] = pack(sums[0], sums[1])


@T.macro
def _squares(x: Buffer) -> Expr:
    sums = T.alloc_local((2,), T.float32)
    for which in BOTH:
        sums[which] = 0
        for vector in T.unroll(x.shape[0]):
            for i in T.unroll(x.shape[1]):
                value = unpack(x[vector, i], which)
                sums[which] = T.fma(value, value, sums[which])
    return sums[0] + sums[1]


@T.macro
def _normalize(
    share: _Share, x: Buffer, squares: Expr, rms_eps: Expr, norm_slice: Buffer
) -> Buffer:
    normed = T.alloc_local(x.shape, T.uint32)
    factor = materialize(inverse_rms(squares, share.shape.channels, rms_eps))
    weights = T.alloc_local((2 * share.width,), T.float32)
    for vector in T.unroll(share.vectors):
        for i in T.vectorized(2 * share.width):
            if share.holds_norm_weight:
                weights[i] = norm_slice[vector, i]
            else:
                weights[i] = norm_slice[2 * share.word(vector) + i]
        for i in T.unroll(share.width):
            pair = (unpack(x[vector, i], h) * factor * weights[2 * i + h] for h in BOTH)
            normed[vector, i] = pack(*pair)
    return normed


@T.macro
def _store(walk: Walk, step: Expr, share: _Share, x: Buffer, target: Buffer) -> None:
    store = {1: T.stg32, 2: T.stg64, 4: T.stg128}[share.width]
    token = materialize(walk.token(step, share.slot))
    if step >= 0 and token < walk.tokens:
        for vector in T.unroll(share.vectors):
            words = x[vector, T.Ramp(0, 1, share.width) if share.width > 1 else 0]
            channel = walk.first_channel + 2 * share.word(vector)
            store(target[T.cast(token, T.int64), channel], words)
