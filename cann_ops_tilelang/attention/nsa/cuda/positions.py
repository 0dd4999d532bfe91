"""Finds each token's and each compressed entry's position, and rotates rows by theirs."""

import math

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, search
from cann_ops_tilelang._cuda.tiles import Index, set_passes
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS
from cann_ops_tilelang.attention.nsa.cuda.geometry import Band, Packing

_THREADS = 128
# A thread rotates this many heads by the angles that it has worked out.
_THREAD_HEADS = 8


def locate_program() -> Program:
    columns, count = T.dynamic("columns, count")

    @T.prim_func
    def nsa_locate(
        sequences: T.Tensor((FIELDS, columns), T.int32),
        tokens: T.int32,
        size: T.int32,
        stride_bits: T.int32,
        places: T.Tensor((count,), T.int32),
    ) -> None:
        packing = Packing(sequences, tokens, Band())
        with T.Kernel(T.ceildiv(tokens, _THREADS), threads=_THREADS) as cta:
            set_passes()
            index, entries = cta * _THREADS + T.get_thread_binding(), tokens >> stride_bits
            if index < tokens:
                owner = search(packing.sequences, packing.first_token, index)
                places[index] = index - packing.first_token(owner)
            if index < entries:
                s = search(
                    packing.sequences, lambda s: packing.first_token(s) >> stride_bits, index
                )
                first, end = (
                    materialize(packing.first_token(s)),
                    materialize(packing.first_token(s + 1)),
                )
                position = (index - (first >> stride_bits)) << stride_bits
                used = (s > 0) & (s < packing.sequences - 1) & (first + position + size <= end)
                places[tokens + index] = T.Select(used, first + position, -1)
                places[tokens + entries + index] = position

    return nsa_locate


def rotate_program(dim: int, dtype: str) -> Program:
    rows, heads = T.dynamic("rows, heads")
    across = threads_across(dim)

    @T.prim_func
    def nsa_rotate(
        x: T.Tensor((rows, heads, dim), dtype),
        positions: T.Tensor((rows,), T.int32),
        log2_theta: T.float64,
        direction: T.float32,
        out: T.Tensor((rows, heads, dim), dtype),
    ) -> None:
        grid = T.ceildiv(rows, _THREADS // across), T.ceildiv(heads, _THREAD_HEADS)
        with T.Kernel(*grid, threads=_THREADS) as (cta, part):
            row = materialize(cta * (_THREADS // across) + T.get_thread_binding() // across)
            if row < rows:
                turn = turn_of(positions[row], dim, log2_theta, direction)
                for member in T.unroll(_THREAD_HEADS):
                    head = part * _THREAD_HEADS + member
                    if head < heads:
                        store_turned(load_pair(x, (row, head)), turn, out, (row, head))

    return nsa_rotate


def threads_across(dim: int) -> int:
    """A thread has a *pair* of vectors of a row: the same columns of its two halves."""
    return dim // 2 // VECTOR


def own_columns(dim: int) -> tuple[Expr, Expr]:
    low = T.get_thread_binding() % threads_across(dim) * VECTOR
    return low, low + dim // 2


@T.macro
def turn_of(position: Expr, dim: int, log2_theta: Expr, direction: Expr) -> tuple[Buffer, Buffer]:
    """The cosines and sines of the thread's pair."""
    cos, sin = T.alloc_local((VECTOR,), T.float32), T.alloc_local((VECTOR,), T.float32)
    half = dim // 2
    # In FP32, an angle would be off by 0.01 at 131,072 tokens.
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
def store_turned(pair: Buffer, turn: tuple[Buffer, Buffer], target: Buffer, index: Index) -> None:
    """The roundings are stated, so that a key has the same bits from every kernel."""
    cos, sin = turn
    turned = T.alloc_local((2, VECTOR), T.float32)
    for i in T.unroll(VECTOR):
        turned[0, i] = T.fma(pair[0, i], cos[i], -pair[1, i] * sin[i])
        turned[1, i] = T.fma(pair[1, i], cos[i], pair[0, i] * sin[i])
    for side, column in enumerate(own_columns(int(target.shape[-1]))):
        for i in T.vectorized(VECTOR):
            target[(*index, column + i)] = turned[side, i]
