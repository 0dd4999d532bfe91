"""Finds each token's and each compressed entry's position, and rotates rows by theirs."""

import math

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import pinned, search
from cann_ops_tilelang._cuda.tiles import set_passes
from cann_ops_tilelang._programs import Program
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
                first, end = pinned(packing.first_token(s)), pinned(packing.first_token(s + 1))
                position = (index - (first >> stride_bits)) << stride_bits
                used = (s > 0) & (s < packing.sequences - 1) & (first + position + size <= end)
                places[tokens + index] = T.Select(used, first + position, -1)
                places[tokens + entries + index] = position

    return nsa_locate


def rotate_program(dim: int, dtype: str) -> Program:
    rows, heads = T.dynamic("rows, heads")
    half = dim // 2
    across = half // VECTOR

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
            cos, sin = T.alloc_local((VECTOR,), T.float32), T.alloc_local((VECTOR,), T.float32)
            pair = T.alloc_local((2, VECTOR), T.float32)
            row = pinned(cta * (_THREADS // across) + T.get_thread_binding() // across)
            column = T.get_thread_binding() % across * VECTOR
            if row < rows:
                # In FP32, an angle would be off by 0.01 at 131,072 tokens.
                turns, ratio = T.alloc_var(T.float64), pinned(T.exp2(-log2_theta / half))
                turns = T.exp2(-log2_theta * column / half) * positions[row] / T.float64(math.tau)
                for i in T.unroll(VECTOR):
                    angle = pinned(T.cast(turns - T.round(turns), T.float32) * math.tau)
                    cos[i] = T.__cos(angle)
                    sin[i] = T.__sin(angle) * direction
                    turns *= ratio
                for member in T.unroll(_THREAD_HEADS):
                    head = part * _THREAD_HEADS + member
                    if head < heads:
                        for side in (0, 1):
                            for i in T.vectorized(VECTOR):
                                pair[side, i] = x[row, head, side * half + column + i]
                        for i in T.vectorized(VECTOR):
                            out[row, head, column + i] = pair[0, i] * cos[i] - pair[1, i] * sin[i]
                        for i in T.vectorized(VECTOR):
                            out[row, head, half + column + i] = (
                                pair[1, i] * cos[i] + pair[0, i] * sin[i]
                            )

    return nsa_rotate
