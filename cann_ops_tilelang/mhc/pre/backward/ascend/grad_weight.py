"""The weight's gradient, in FP32: `grad_weight[j, k] = sum over tokens t of G[j, t] * r[t, k]`.

A work item is 256 columns, whose sums stay in L0C while all tokens of the chunk pass:

    G, r   GM -MTE2-> L1 -MTE1-> L0 -M-> L0C -FIX-> GM

Later chunks add to the first with atomics. Their order is still fixed, as each is a launch.
"""

import functools

import tilelang.ascend.language as T
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_major_k_layout, make_ascend_major_mn_layout

from cann_ops_tilelang._ascend.dialect import (
    Buffer,
    Scalar,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.pre.ascend.copies import load_operand, write
from cann_ops_tilelang.mhc.pre.ascend.plan import padded

_BLOCK, _WIDTH = 64, 256  # tokens and columns; two such tiles fill L0B
_L1_STAGES = 4
_INPUTS, _LEFT, _RIGHT, _SUMS = 0, 4, 6, 8  # mutexes, one for each stage


class _CubeCore:
    def __init__(self, rows: int, parts: int) -> None:
        self.rows, self.parts = padded(rows), parts
        # The last of the merged axes is the part.
        self.grads = T.alloc_l1((_L1_STAGES * 2, self.rows, _BLOCK), "bfloat16")
        self.streams = T.alloc_l1((_L1_STAGES * parts, _BLOCK, _WIDTH), "bfloat16")
        self.left = T.alloc_l0a((2 * 2, self.rows, _BLOCK), "bfloat16")
        self.right = T.alloc_l0b((2, _BLOCK, _WIDTH), "bfloat16")
        self.sums = T.alloc_l0c((2, self.rows, _WIDTH), "float32")
        T.annotate_layout(
            {x: make_ascend_major_k_layout(x) for x in (self.grads, self.streams, self.left)}
            | {self.right: make_ascend_major_mn_layout(self.right)}
        )

    @inline
    def add_block(
        self, grads: Buffer, streams: Buffer, block: Scalar, first: Scalar, turn: Scalar
    ) -> None:
        stage, left, token = block % _L1_STAGES, block % 2, block * _BLOCK
        with on_pipe("MTE2", _INPUTS + stage):
            for part in (0, 1):
                load_operand(grads, part, 0, token, self.grads, 2 * stage + part)
            for part in tuple(range(self.parts)):
                load_operand(streams, part, token, first, self.streams, stage * self.parts + part)
        with on_pipe("MTE1", _INPUTS + stage, _LEFT + left):
            for part in (0, 1):
                T.copy(self.grads[2 * stage + part, :, :], self.left[2 * left + part, :, :])
        for part in tuple(range(self.parts)):
            right = (block * self.parts + part) % 2
            with on_pipe("MTE1", _INPUTS + stage, _RIGHT + right):
                T.copy(self._staged(stage, part), self.right[right, :, :])
            with on_pipe("M", _LEFT + left, _RIGHT + right, _SUMS + turn % 2):
                for of_grads in (0, 1):
                    T.gemm(
                        self.left[2 * left + of_grads, :, :],
                        self.right[right, :, :],
                        self.sums[turn % 2, :, :],
                        clear_accum=False if part + of_grads else block == 0,
                    )

    def _staged(self, stage: Scalar, part: int) -> Buffer:
        return self.streams[stage * self.parts + part, :, :]


@functools.cache
def grad_weight_program(rows: int, parts: int, cores: int) -> Program:
    tokens, depth = T.dynamic("tokens, depth")

    @T.prim_func
    def mhc_grad_weight(
        grad_weight: T.Tensor((rows, depth), "float32"),
        grad_product: T.Tensor((2, rows, tokens), "bfloat16"),
        streams: T.Tensor((parts, tokens, depth), "bfloat16"),
        adds: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            cube = _CubeCore(rows, parts)
            if adds != 0:
                T.set_atomic("add", "float32")
            for turn in T.serial(share(T.ceildiv(depth, _WIDTH), core, cores)):
                first = materialize((turn * cores + core) * _WIDTH)
                for block in T.serial(T.ceildiv(tokens, _BLOCK)):
                    cube.add_block(grad_product, streams, block, first, turn)
                width = materialize(T.min(_WIDTH, depth - first))
                with on_pipe("FIX", _SUMS + turn % 2):
                    write(cube.sums[turn % 2, :rows, :width], grad_weight[:, first : first + width])
            T.set_atomic_none()

    return mhc_grad_weight
