"""RoPE on rows of `D` values, for the kernels that apply it.

    angle           = position * theta ** (-i / (D / 2))          for i < D / 2
    out[i]          = x[i] * cos(angle) - x[i + D / 2] * sin(angle)
    out[i + D / 2]  = x[i + D / 2] * cos(angle) + x[i] * sin(angle)

A thread has a *pair* of vectors of a row: the same columns of its two halves.
"""

import math

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import Index


def threads_across(dim: int) -> int:
    """How many threads share a row."""
    return dim // 2 // VECTOR


def own_columns(dim: int) -> tuple[Expr, Expr]:
    """The first column of each vector of the thread's pair."""
    low = T.get_thread_binding() % threads_across(dim) * VECTOR
    return low, low + dim // 2


@T.macro
def rotation_at(
    position: Expr, dim: int, log2_theta: Expr, direction: Expr
) -> tuple[Buffer, Buffer]:
    """The cosines and sines of the thread's pair."""
    cos, sin = T.alloc_local((VECTOR,), T.float32), T.alloc_local((VECTOR,), T.float32)
    half = dim // 2
    # The angle is counted in whole turns, and in FP64. FP32 would be off by 0.01 at 131,072 tokens.
    turns, ratio = T.alloc_var(T.float64), materialize(T.exp2(-log2_theta / half))
    turns = T.exp2(-log2_theta * own_columns(dim)[0] / half) * position / T.float64(math.tau)
    for i in T.unroll(VECTOR):
        angle = materialize(T.cast(turns - T.round(turns), T.float32) * math.tau)
        cos[i] = T.__cos(angle)
        sin[i] = T.__sin(angle) * direction
        turns *= ratio
    return cos, sin


@T.macro
def load_pair(source: Buffer, index: Index) -> Buffer:
    pair = T.alloc_local((2, VECTOR), T.float32)
    for side, column in enumerate(own_columns(int(source.shape[-1]))):
        for i in T.vectorized(VECTOR):
            pair[side, i] = source[(*index, column + i)]
    return pair


@T.macro
def store_rotated(
    pair: Buffer, rotation: tuple[Buffer, Buffer], target: Buffer, index: Index
) -> None:
    """The FMAs are explicit, so that a key is rounded to the same bits in every kernel."""
    cos, sin = rotation
    rotated = T.alloc_local((2, VECTOR), T.float32)
    for i in T.unroll(VECTOR):
        rotated[0, i] = T.fma(pair[0, i], cos[i], -pair[1, i] * sin[i])
        rotated[1, i] = T.fma(pair[1, i], cos[i], pair[0, i] * sin[i])
    for side, column in enumerate(own_columns(int(target.shape[-1]))):
        for i in T.vectorized(VECTOR):
            target[(*index, column + i)] = rotated[side, i]


def own_heads(count: int, dim: int, threads: int) -> list[Expr]:
    """The heads of which this thread has a pair. The last may lie past `count`."""
    across = threads_across(dim)
    return [
        first + T.get_thread_binding() // across for first in range(0, count, threads // across)
    ]


@T.macro
def copy_pair(source: Buffer, index: Index, target: Buffer, target_index: Index) -> None:
    for column in own_columns(int(source.shape[-1])):
        for i in T.vectorized(VECTOR):
            target[(*target_index, column + i)] = source[(*index, column + i)]
