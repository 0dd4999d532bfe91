"""A CTA's part of the projection, for a tile of tokens:

    dots[row, token] = sum over the CTA's slice of weight[row] * r,    and the sum of r * r

The warps divide the slice, and each keeps its columns of the weight in registers as the MMA's
operand A. A weight is the sum of two BF16 parts, which gives 16 bits where TF32 has 11. Eight rows'
high parts fill the upper half of A and their low parts the lower one, so a thread gets both halves
of a dot product. The tokens are the columns of B, and so never meet.

The order of a sum is free, so a lane takes four neighbouring channels for its places in an MMA.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import mma
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize
from cann_ops_tilelang._cuda.tiles import own_column, register

from .pairs import BOTH, pack, unpack
from .slots import STREAMS, Slots

_MMA_DEPTH, _MMA_TOKENS = 16, 8


@T.macro
def load_weight(weight: Buffer, slots: Slots) -> Buffer:
    """The warp's columns, as [MMAs in depth, octets of rows, registers of A]."""
    rows, channels = int(weight.shape[0]), int(weight.shape[1]) // STREAMS
    warps_per_stream = int(slots.words.shape[1]) // STREAMS
    depth, octets = 2 * slots.row_words // warps_per_stream, T.ceildiv(rows, 8).value
    held = T.alloc_local((depth // _MMA_DEPTH, octets, 4), T.uint32)
    loaded = T.alloc_local((depth // _MMA_DEPTH, octets, 4), weight.dtype)
    stream, part = slots.warp // warps_per_stream, slots.warp % warps_per_stream
    first = materialize((stream * channels + slots.first_channel + part * depth) // 4)
    for step in T.unroll(depth // _MMA_DEPTH):
        for octet in T.unroll(octets):
            # Rows past the last repeat earlier ones, and their results are never used.
            row = (8 * octet + lane_index() // 4) % rows
            for i in T.vectorized(4):
                loaded[step, octet, i] = weight[row, (first + 4 * step + lane_index() % 4) * 4 + i]
    for step in T.unroll(depth // _MMA_DEPTH):
        for octet in T.unroll(octets):
            for pair in BOTH:
                even = T.cast(loaded[step, octet, 2 * pair], T.float32)
                odd = T.cast(loaded[step, octet, 2 * pair + 1], T.float32)
                high = pack(even, odd)
                held[step, octet, 2 * pair] = high
                held[step, octet, 2 * pair + 1] = pack(
                    even - unpack(high, 0), odd - unpack(high, 1)
                )
    return held


@T.macro
def project(slots: Slots, stage: Expr, held: Buffer, partials: Buffer, turn: Expr) -> None:
    """Fills `partials[turn, warp, token]` with the dots, and then four parts of the squares."""
    steps, octets, _ = map(int, held.shape)
    groups = int(slots.words.shape[1]) // _MMA_TOKENS
    dots = T.alloc_local((groups * octets * 4,), T.float32)
    squares = T.alloc_local((2 * groups,), T.float32)
    b = T.alloc_local((2,), T.uint32)
    mma.clear(dots)
    mma.clear(squares)
    for step in T.unroll(steps):
        for group in T.unroll(groups):
            token = group * _MMA_TOKENS + lane_index() // 4
            word = (slots.warp * steps + step) * (_MMA_DEPTH // 2) + lane_index() % 4 * 2
            for i in T.vectorized(2):
                b[i] = slots.words[stage, token, word + i]
            for octet in T.unroll(octets):
                mma.mma_sync(
                    held, (step * octets + octet) * 4, b, 0, dots, (group * octets + octet) * 4
                )
            for i in T.unroll(2):
                for which in BOTH:
                    value = unpack(b[i], which)
                    squares[2 * group + which] = T.fma(value, value, squares[2 * group + which])
    for group in T.unroll(groups):
        for octet in T.unroll(octets):
            for i in T.unroll(2):
                high, low = (register(half, group * octets + octet, i) for half in BOTH)
                row = 8 * octet + lane_index() // 4
                partials[turn, slots.warp, own_column(group, i), row] = dots[high] + dots[low]
        partials[
            turn, slots.warp, group * _MMA_TOKENS + lane_index() // 4, 8 * octets + lane_index() % 4
        ] = squares[2 * group] + squares[2 * group + 1]
