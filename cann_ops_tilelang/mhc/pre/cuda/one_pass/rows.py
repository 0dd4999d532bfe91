"""What a warp does along the channels of its own token: mix, collapse and normalize."""

import math

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index
from cann_ops_tilelang.mhc.post.cuda.forward import new_stream

from .pairs import BOTH, pack, unpack
from .slots import COMB, POST, STREAMS, Slots


def _vectors(row_words: int, widest: int = 4) -> tuple[int, int]:
    """How many vectors each lane has in a row, and their words."""
    width = math.gcd(row_words // 32, widest)
    return row_words // 32 // width, width


def _word(vector: Expr, width: int) -> Expr:
    return (32 * vector + lane_index()) * width


@T.macro
def load_floats(slots: Slots, stage: Expr, place: int, count: int) -> Buffer:
    """Some of the token's gates."""
    words = T.alloc_local((count,), T.uint32)
    floats = T.alloc_local((count,), T.float32)
    for i in T.vectorized(count):
        words[i] = slots.words[stage, slots.warp, place + i]
    for i in T.unroll(count):
        floats[i] = T.call_extern(T.float32, "__uint_as_float", words[i])
    return floats


@T.macro
def _load_rows(slots: Slots, stage: Expr, vector: Expr, words: Buffer) -> None:
    rows, width = map(int, words.shape)
    for row in T.unroll(rows):
        for i in T.vectorized(width):
            place = row * slots.row_words + _word(vector, width)
            words[row, i] = slots.words[stage, slots.warp, place + i]


@T.macro
def mix(slots: Slots, stage: Expr, mixes: bool) -> None:
    """`mhc_post`, in place."""
    # The weight leaves too few registers for vectors of 16 bytes.
    vectors, width = _vectors(slots.row_words, 2)
    gates = load_floats(slots, stage, slots.tail + POST, STREAMS * (1 + STREAMS * mixes))
    old, mixed = (T.alloc_local((rows, width), T.uint32) for rows in (STREAMS + 1, STREAMS))
    for vector in T.unroll(vectors):
        _load_rows(slots, stage, vector, old)
        for i in T.unroll(width):
            for target in tuple(range(STREAMS)):
                mixed[target, i] = pack(*(_mixed(old, i, which, gates, target) for which in BOTH))
        for row in T.unroll(STREAMS):
            for i in T.vectorized(width):
                place = row * slots.row_words + _word(vector, width)
                slots.words[stage, slots.warp, place + i] = mixed[row, i]


def _mixed(old: Buffer, word: Expr, which: int, gates: Buffer, target: int) -> Expr:
    *streams, x = (unpack(old[row, word], which) for row in range(STREAMS + 1))
    comb = [gates[i] for i in range(COMB + target, int(gates.shape[0]), STREAMS)]
    return new_stream(target, x, streams, gates[POST + target], comb)


@T.macro
def allocate_x(slots: Slots, widest: int) -> Buffer:
    return T.alloc_local(_vectors(slots.row_words, widest), T.uint32)


@T.macro
def collapse(slots: Slots, stage: Expr, pre: Buffer, x: Buffer) -> Expr:
    """Fills `x`, and returns the sum of the squares of this lane's part."""
    vectors, width = map(int, x.shape)
    words = T.alloc_local((STREAMS, width), T.uint32)
    sums, squares = (T.alloc_local((2,), T.float32) for _ in range(2))
    for which in BOTH:
        squares[which] = 0
    for vector in T.unroll(vectors):
        _load_rows(slots, stage, vector, words)
        for i in T.unroll(width):
            for which in BOTH:
                sums[which] = pre[0] * unpack(words[0, i], which)
                for stream in T.unroll(1, STREAMS):
                    sums[which] = T.fma(pre[stream], unpack(words[stream, i], which), sums[which])
            x[vector, i] = pack(sums[0], sums[1])
            for which in BOTH:
                rounded = unpack(x[vector, i], which)
                squares[which] = T.fma(rounded, rounded, squares[which])
    return squares[0] + squares[1]


@T.macro
def normalize(x: Buffer, factor: Expr, norm_weight: Buffer) -> None:
    """In place. `norm_weight` is the CTA's slice, in FP32."""
    vectors, width = map(int, x.shape)
    weights = T.alloc_local((2 * width,), T.float32)
    for vector in T.unroll(vectors):
        for i in T.vectorized(2 * width):
            weights[i] = norm_weight[2 * _word(vector, width) + i]
        for i in T.unroll(width):
            x[vector, i] = pack(
                *(unpack(x[vector, i], which) * factor * weights[2 * i + which] for which in BOTH)
            )


@T.macro
def store_x(x: Buffer, target: Buffer, token: Expr, first_channel: Expr) -> None:
    vectors, width = map(int, x.shape)
    store = {1: T.stg32, 2: T.stg64, 4: T.stg128}[width]
    if token < target.shape[0]:
        for vector in T.unroll(vectors):
            words = x[vector, T.Ramp(0, 1, width) if width > 1 else 0]
            store(target[token, first_channel + 2 * _word(vector, width)], words)
