"""The gradients of the streams and of the gains, from G and the factors of `gates.py`.

    normed           = inverse * sum over i of mix[i] * r[i]
    grad_s           = inverse * (grad_x * gains - overlap * normed)
    grad_residual[i] = (G W)[i] + mix[i] * grad_s - shrink * r[i] + grad_streams[i]
    grad_gains       = sum over tokens of grad_x * normed

A work item is a tile of channels of a group of tokens, which pass in blocks while the tile's
columns of W stay in L1. Each vector core takes half of a block, and leaves its share of the item's
`grad_gains` for `sums.py`.

    cube core     W, G            GM -MTE2-> L1 -MTE1-> L0 -M-> L0C -FIX-+
                                                                         v
    vector cores  G W                                                   UB -+
                  r, grad_x, factors, grad_streams           GM -MTE2-> UB -+-V-> UB -MTE3-> GM
"""

import functools
from typing import NamedTuple

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_major_k_layout, make_ascend_major_mn_layout

from cann_ops_tilelang._ascend.dialect import (
    BYPASS_L2,
    LANES,
    Buffer,
    Scalar,
    Vector,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.floats import load_floats, store_floats
from cann_ops_tilelang._ascend.semaphores import Semaphore
from cann_ops_tilelang._ascend.sparse.operands import Accumulators, keep_order
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.pre.ascend.copies import load_operand, write
from cann_ops_tilelang.mhc.pre.ascend.plan import GROUP, Form, padded

from .gates import INVERSE, MINUS_OVERLAP, MINUS_SHRINK, MIX

_PRODUCTS_READY, _PRODUCTS_FREE = Semaphore(0, "FIX", "V"), Semaphore(1, "V", "FIX")

# Mutexes, one for each of two stages: the cube core's, then a vector core's.
_WEIGHT, _GRADS, _LEFT, _RIGHT, _SUMS = range(0, 10, 2)
_INPUTS, _OUTPUTS, _GAINS, _GRAD_GAINS = range(0, 8, 2)

# Pairs of a part of G and a part of W. The two low parts' product is below the parts' own error.
_TERMS = (0, 0), (0, 1), (1, 0)


def _block_shape(form: Form) -> tuple[int, int]:
    """The tokens and the channels of a block, two of which fit UB."""
    return 64 // form.itemsize, 128 if form.streams <= 4 else 64


class _Item(NamedTuple):
    stage: Scalar
    group: Scalar
    channel: Scalar  # the first
    width: Scalar


class _CubeCore:
    def __init__(self, form: Form, weight: Buffer, grads: Buffer, products: Buffer) -> None:
        self.weight, self.grads, self.products = weight, grads, products
        self.streams, self.rows = form.streams, padded(form.rows)
        self.block, self.pitch = block, pitch = _block_shape(form)
        # The last of the merged axes of each operand is its part.
        self.weight_l1 = T.alloc_l1((2 * form.streams * 2, self.rows, pitch), "bfloat16")
        self.grads_l1 = T.alloc_l1((2 * 2, self.rows, block), "bfloat16")
        self.left = T.alloc_l0a((2 * 2, self.rows, block), "bfloat16")
        self.right = T.alloc_l0b((2 * 2, self.rows, pitch), "bfloat16")
        self.sums = Accumulators(2, block, pitch)
        T.annotate_layout(
            {each: make_ascend_major_k_layout(each) for each in (self.weight_l1, self.grads_l1)}
            | {each: make_ascend_major_mn_layout(each) for each in (self.left, self.right)}
        )

    def _plane(self, item: _Item, stream: Scalar, part: Scalar) -> Scalar:
        return (item.stage * self.streams + stream) * 2 + part

    @inline
    def begin(self, item: _Item) -> None:
        """Past the last channel lie the next stream's columns or zeros, which reach no result."""
        with on_pipe("MTE2", _WEIGHT + item.stage):
            for stream in T.serial(self.streams):
                first = materialize(stream * (self.weight.shape[2] // self.streams) + item.channel)
                for part in T.serial(2):
                    plane = self._plane(item, stream, part)
                    load_operand(self.weight, part, 0, first, self.weight_l1, plane)

    @inline
    def visit(self, item: _Item, token: Scalar, stage: Scalar) -> None:
        with on_pipe("MTE2", _GRADS + stage):
            for part in (0, 1):
                load_operand(self.grads, part, 0, token, self.grads_l1, 2 * stage + part)
        with on_pipe("MTE1", _GRADS + stage, _LEFT + stage):
            for part in (0, 1):
                T.copy(self.grads_l1[2 * stage + part, :, :], self.left[2 * stage + part, :, :])
        _PRODUCTS_FREE.wait()
        for stream in T.serial(self.streams):
            slot = stream % 2
            with on_pipe("MTE1", _WEIGHT + item.stage, _RIGHT + slot):
                for part in (0, 1):
                    plane = self._plane(item, stream, part)
                    T.copy(self.weight_l1[plane, :, :], self.right[2 * slot + part, :, :])
            with on_pipe("M", _LEFT + stage, _RIGHT + slot, _SUMS + slot):
                for of_grads, of_weight in _TERMS:
                    keep_order(self.block, self.pitch)
                    T.gemm(
                        self.left[2 * stage + of_grads, :, :],
                        self.right[2 * slot + of_weight, :, :],
                        self.sums.whole[slot, :, :],
                        transpose_A=True,
                        clear_accum=of_grads + of_weight == 0,
                    )
            with on_pipe("FIX", _SUMS + slot):
                self.sums.deal_out(slot, self.products, stage, stream * self.pitch)
        _PRODUCTS_READY.post()

    def end(self, item: _Item) -> None:
        """Only the vector cores sum over an item."""


class _Tensors(NamedTuple):
    """The streams and their gradients are [tokens * n, C]."""

    grad_residual: Buffer
    gain_parts: Buffer
    residual: Buffer
    grad_streams: Buffer  # or None
    grad_x: Buffer
    gains: Buffer
    factors: Buffer


class _VectorCore:
    def __init__(self, form: Form, half: Scalar, gm: _Tensors, products: Buffer) -> None:
        self.half, self.gm, self.products, self.streams = half, gm, products, form.streams
        block, self.pitch = _block_shape(form)
        self.tokens, shape = block // 2, (2, block // 2 * form.streams, self.pitch)
        self.residual, self.out = (T.alloc_shared(shape, form.dtype) for _ in range(2))
        self.added: Buffer = None if gm.grad_streams is None else T.alloc_shared(shape, form.dtype)
        self.grad_x = T.alloc_shared((2, self.tokens, self.pitch), form.dtype)
        self.factors = T.alloc_shared((2, MIX + form.streams, self.tokens), "float32")
        self.gains, self.grad_gains = (T.alloc_shared((2, self.pitch), "float32") for _ in range(2))

    @inline
    def begin(self, item: _Item) -> None:
        with on_pipe("MTE2", _GAINS + item.stage):
            T.copy(self.gm.gains[_columns(item)], self.gains[item.stage, : item.width])
        with on_pipe("V", _GRAD_GAINS + item.stage), T.SimdVF():
            for i in hardware_loop(self.pitch // LANES):
                S.vsts(self.grad_gains[item.stage, i * LANES], S.vdup(0.0, "float32"))

    @inline
    def visit(self, item: _Item, token: Scalar, stage: Scalar) -> None:
        gm, n, width = self.gm, self.streams, item.width
        first = materialize(token + self.half * self.tokens)
        count = materialize(T.max(T.min(self.tokens, gm.grad_x.shape[0] - first), 0))
        tokens, rows = slice(first, first + count), slice(first * n, first * n + count * n)
        with on_pipe("MTE2", _INPUTS + stage):
            if count > 0:
                T.copy(gm.factors[:, tokens], self.factors[stage, :, :count])
                T.copy(gm.grad_x[tokens, _columns(item)], self.grad_x[stage, :count, :width])
                T.copy(gm.residual[rows, _columns(item)], self.residual[stage, : count * n, :width])
                if gm.grad_streams is not None:
                    T.copy(
                        gm.grad_streams[rows, _columns(item)],
                        self.added[stage, : count * n, :width],
                        l2_cache_ctrl=BYPASS_L2,
                    )
        of_item = _GAINS + item.stage, _GRAD_GAINS + item.stage
        with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage, *of_item):
            _PRODUCTS_READY.wait()
            with T.SimdVF():
                for i in hardware_loop(self.pitch // LANES):
                    self._columns_of_block(item.stage, stage, i * LANES, count)
            _PRODUCTS_FREE.post()
        with on_pipe("MTE3", _OUTPUTS + stage):
            if count > 0:
                T.copy(self.out[stage, : count * n, :width], gm.grad_residual[rows, _columns(item)])

    def _factor(self, stage: Scalar, row: int, token: Scalar) -> Vector:
        return S.vld(self.factors[stage, row, token], "BRC_B32")

    @inline
    def _columns_of_block(
        self, item_stage: Scalar, stage: Scalar, column: Scalar, count: Scalar
    ) -> None:
        n, words, each = self.streams, S.pset(32), tuple(range(self.streams))
        values, mix = S.alloc_local((n,), "float32"), S.alloc_local((n,), "float32")
        total, grad_gains = S.alloc_var("float32"), S.alloc_var("float32")
        gains = S.vld(self.gains[item_stage, column])
        grad_gains = S.vld(self.grad_gains[item_stage, column])
        for token in hardware_loop(count):
            for i in each:
                values[i] = load_floats(self.residual, (stage, token * n + i, column))
                mix[i] = self._factor(stage, MIX + i, token)
            total = S.vmul(values[0], mix[0])
            for i in each[1:]:
                S.vmula(total, values[i], mix[i])
            inverse = self._factor(stage, INVERSE, token)
            normed, grad_x = (
                S.vmul(total, inverse),
                load_floats(self.grad_x, (stage, token, column)),
            )
            S.vmula(grad_gains, grad_x, normed)
            total = S.vmul(grad_x, gains)
            S.vmula(total, normed, self._factor(stage, MINUS_OVERLAP, token))
            grad_s, minus_shrink = S.vmul(total, inverse), self._factor(stage, MINUS_SHRINK, token)
            for i in each:
                total = S.vld(self.products[stage, token, i * self.pitch + column])
                S.vmula(total, grad_s, mix[i])
                S.vmula(total, values[i], minus_shrink)
                if self.added is not None:
                    total = S.vadd(total, load_floats(self.added, (stage, token * n + i, column)))
                store_floats(self.out, (stage, token * n + i, column), total, words)
        S.vsts(self.grad_gains[item_stage, column], grad_gains)

    @inline
    def end(self, item: _Item) -> None:
        row = 2 * item.group + self.half
        with on_pipe("MTE3", _GRAD_GAINS + item.stage):
            write(
                self.grad_gains[item.stage, : item.width], self.gm.gain_parts[row, _columns(item)]
            )


def _columns(item: _Item) -> slice:
    return slice(item.channel, item.channel + item.width)


@T.macro
def _walk(
    form: Form, grad_x: Buffer, core: Scalar, cores: int, worker: _CubeCore | _VectorCore
) -> None:
    """All three cores take the same items and blocks."""
    (tokens, channels), (size, pitch) = grad_x.shape, _block_shape(form)
    tiles, blocks = T.ceildiv(channels, pitch), T.alloc_var("int32", init=0)
    for turn in T.serial(share(tiles * T.ceildiv(tokens, GROUP), core, cores)):
        group = materialize(T.truncdiv(turn * cores + core, tiles))
        channel = materialize((turn * cores + core - group * tiles) * pitch)
        width = materialize(T.min(pitch, channels - channel))
        item = _Item(turn % 2, group, channel, width)
        worker.begin(item)
        for block in T.serial(T.ceildiv(T.min(GROUP, tokens - group * GROUP), size)):
            token, number = materialize(group * GROUP + block * size), materialize(blocks)
            worker.visit(item, token, number % 2)
            blocks += 1
        worker.end(item)


@functools.cache
def grad_streams_program(form: Form, adds: bool, cores: int) -> Program:
    """Unless it `adds`, it ignores `grad_streams`."""
    tokens, stream_rows, channels, depth, halves = T.dynamic(
        "tokens, stream_rows, channels, depth, halves"
    )
    block, pitch = _block_shape(form)

    @T.prim_func
    def mhc_grad_streams(
        grad_residual: T.Tensor((stream_rows, channels), form.dtype),
        gain_parts: T.Tensor((halves, channels), "float32"),
        residual: T.Tensor((stream_rows, channels), form.dtype),
        grad_streams: T.Tensor((stream_rows, channels), form.dtype),
        grad_x: T.Tensor((tokens, channels), form.dtype),
        gains: T.Tensor((channels,), "float32"),
        factors: T.Tensor((MIX + form.streams, tokens), "float32"),
        grad_product: T.Tensor((2, form.rows, tokens), "bfloat16"),
        weight: T.Tensor((2, form.rows, depth), "bfloat16"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            products = T.alloc_shared((2, block // 2, form.streams * pitch), "float32")
            cube = _CubeCore(form, weight, grad_product, products)

            with T.Cube():
                _walk(form, grad_x, core, cores, cube)
                for _ in (0, 1):
                    _PRODUCTS_FREE.wait()

            with T.Vector() as half:
                added = grad_streams if adds else None
                gm = _Tensors(grad_residual, gain_parts, residual, added, grad_x, gains, factors)
                vector = _VectorCore(form, half, gm, products)
                for _ in (0, 1):
                    _PRODUCTS_FREE.post()
                _walk(form, grad_x, core, cores, vector)

    return mhc_grad_streams
