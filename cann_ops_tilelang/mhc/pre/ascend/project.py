"""The projection and the sums of squares, for one split of the depth and one tile of 64 tokens:

    partials[split, tile, j, t]              = sum over k of W[j, k] * r[t, k]
    partials[split, tile, rows + t % 16, t]  = sum over k of r[t, k]²

The squares are the diagonal of `R R^T`, whose four blocks on that diagonal are stored. The cube has
time to spare for it, and the vector cores would have to read the streams once more. A core takes
consecutive tiles of a split, so its columns of W stay in L1:

    W          GM -MTE2-> L1 -MTE1-> L0A ------+
    r          GM -MTE2-> L1 -MTE1-> L0A, L0B -+-M-> L0C -FIX-> GM

Both come as sums of BF16 parts, and every part of one meets every part of the other.
"""

import functools

import tilelang.ascend.language as T
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_l0c_layout, make_ascend_major_k_layout

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    materialize,
    on_pipe,
    schedule_by_hand,
)
from cann_ops_tilelang._ascend.sparse.operands import PANEL, columns_of, keep_order
from cann_ops_tilelang._jit.programs import Program

from .copies import load_operand, write
from .plan import FRACTAL, padded, split_depth

_L1_STAGES = 4
_ACROSS = LANES // FRACTAL  # the fractals along a side of `R R^T`
# Mutexes, one for each stage or part.
_STREAMS, _RIGHT, _LEFT_WEIGHT, _SUMS = 0, 4, 6, 8
_LEFT_STREAMS, _WEIGHT = 10, 11


class _CubeCore:
    def __init__(self, rows: int, parts: int) -> None:
        self.rows, self.parts, self.depth = rows, parts, split_depth(rows)
        self.weight = T.alloc_l1((2, padded(rows), self.depth), "bfloat16")
        self.streams = T.alloc_l1((_L1_STAGES * parts, LANES, PANEL), "bfloat16")
        self.left_weight = T.alloc_l0a((2, padded(rows), PANEL), "bfloat16")
        self.left_streams = T.alloc_l0a((1, LANES, PANEL), "bfloat16")
        self.right = T.alloc_l0b((2 * parts, LANES, PANEL), "bfloat16")
        self.products = T.alloc_l0c((2, padded(rows), LANES), "float32")
        self.squares = T.alloc_l0c((2, LANES, LANES), "float32")
        # L0C holds a matrix as strips of columns, and so as a row of fractals.
        self.fractals = T.view(self.squares, (2 * _ACROSS**2, FRACTAL, FRACTAL))
        T.annotate_layout({self.fractals: make_ascend_l0c_layout(self.fractals)})
        operands = self.weight, self.streams, self.left_weight, self.left_streams, self.right
        T.annotate_layout({each: make_ascend_major_k_layout(each) for each in operands})

    @inline
    def load_weight(self, weight: Buffer, first: Scalar) -> None:
        with on_pipe("MTE2", _WEIGHT):
            for part in T.serial(2):
                load_operand(weight, part, 0, first, self.weight, part)

    @inline
    def add_panel(
        self, streams: Buffer, token: Scalar, first: Scalar, panel: Scalar, turn: Scalar
    ) -> None:
        stage, parts = panel % _L1_STAGES, tuple(range(self.parts))
        column = materialize(first + panel * PANEL)
        with on_pipe("MTE2", _STREAMS + stage):
            for part in parts:
                load_operand(streams, part, token, column, self.streams, stage * self.parts + part)
        with on_pipe("MTE1", _STREAMS + stage, _RIGHT + panel % 2):
            for part in parts:
                T.copy(self._staged(stage, part), self._right(panel, part))
        for part in (0, 1):
            with on_pipe("MTE1", _WEIGHT, _LEFT_WEIGHT + part):
                T.copy(self.weight[part, :, columns_of(panel)], self.left_weight[part, :, :])
            with on_pipe("M", _LEFT_WEIGHT + part, _RIGHT + panel % 2, _SUMS + turn % 2):
                self._multiply(self.products, turn, self.left_weight, part, panel, part)
        for part in parts:
            with on_pipe("MTE1", _STREAMS + stage, _LEFT_STREAMS):
                T.copy(self._staged(stage, part), self.left_streams[0, :, :])
            with on_pipe("M", _LEFT_STREAMS, _RIGHT + panel % 2, _SUMS + turn % 2):
                self._multiply(self.squares, turn, self.left_streams, 0, panel, part)

    def _staged(self, stage: Scalar, part: int) -> Buffer:
        return self.streams[stage * self.parts + part, :, :]

    def _right(self, panel: Scalar, part: int) -> Buffer:
        return self.right[panel % 2 * self.parts + part, :, :]

    @inline
    def _multiply(
        self, sums: Buffer, turn: Scalar, left: Buffer, slot: int, panel: Scalar, left_part: int
    ) -> None:
        for part in tuple(range(self.parts)):
            keep_order(int(sums.shape[1]), LANES)
            T.gemm(
                left[slot, :, :],
                self._right(panel, part),
                sums[turn % 2, :, :],
                transpose_B=True,
                clear_accum=False if left_part + part else panel == 0,
            )

    @inline
    def store(self, partials: Buffer, work_item: Scalar, turn: Scalar) -> None:
        rows, stage = self.rows, turn % 2
        with on_pipe("FIX", _SUMS + stage):
            write(self.products[stage, :rows, :], partials[work_item, :rows, :])
            for i in T.serial(_ACROSS):
                diagonal, tokens = (
                    (stage * _ACROSS + i) * _ACROSS + i,
                    slice(i * FRACTAL, (i + 1) * FRACTAL),
                )
                write(self.fractals[diagonal, :, :], partials[work_item, rows:, tokens])


@functools.cache
def project_program(rows: int, parts: int, cores: int) -> Program:
    work_items, tokens, depth = T.dynamic("work_items, tokens, depth")

    @T.prim_func
    def mhc_project(
        partials: T.Tensor((work_items, rows + FRACTAL, LANES), "float32"),
        streams: T.Tensor((parts, tokens, depth), "bfloat16"),
        weight: T.Tensor((2, rows, depth), "bfloat16"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            cube, tiles = _CubeCore(rows, parts), T.ceildiv(tokens, LANES)
            start = materialize(work_items * core // cores)
            for turn in T.serial(work_items * (core + 1) // cores - start):
                split = materialize(T.truncdiv(start + turn, tiles))
                token = materialize((start + turn - split * tiles) * LANES)
                first = materialize(split * cube.depth)
                if turn == 0 or token == 0:
                    cube.load_weight(weight, first)
                for panel in T.serial(T.ceildiv(T.min(cube.depth, depth - first), PANEL)):
                    cube.add_panel(streams, token, first, panel, turn)
                cube.store(partials, start + turn, turn)

    return mhc_project
