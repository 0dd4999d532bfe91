"""From the gradients of a tile of 64 tokens' gates to G, with a token in each lane.

    inverse     = 1 / sqrt(s . s / C + rms_eps), or 1 without a norm
    overlap     = inverse * (s . u) / C, or 0 without one
    grad_mix[i] = inverse * (r[i] . u - overlap * inverse * (r[i] . s))
    G[j]        = grad_logits[j] * scale[gate of j] * rms_factor
    shrink      = (G . m) * rms_factor / nC

`rms_factor` is the last of `stats`. G leaves in two BF16 parts. The tile's shares of the gradients
of `bias` and `scale` are left for `sums.py`.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    below,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.pre.ascend.copies import write
from cann_ops_tilelang.mhc.pre.ascend.lanes import (
    ByToken,
    Logits,
    flat_parameter,
    inverse_rms,
    sigmoid,
    total,
)
from cann_ops_tilelang.mhc.pre.ascend.plan import Form, padded
from cann_ops_tilelang.mhc.pre.ascend.split import store_parts

from .dots import dot_count
from .sinkhorn import SinkhornBackward

# The rows of `factors`. The last is the first of n.
INVERSE, MINUS_OVERLAP, MINUS_SHRINK, MIX = range(4)

_INPUTS, _OUTPUTS = 0, 1  # mutexes


def _given(gradient: ByToken, column: Scalar) -> Vector:
    """Zero if the call has none."""
    return gradient.get(column, _everywhere_if(gradient.tensor.shape[0]))


def _everywhere_if(number: Scalar) -> Vector:
    return S.vcmps(S.vdup(number, "int32"), 0, op="ne")


class _Tile:
    """`grads` has a register for each row of the weight, which ends as its logit's gradient."""

    def __init__(self, streams: int, gates: int, stats: Buffer, mix: Buffer, dots: Buffer) -> None:
        self.streams, self.logits = streams, Logits(streams, gates)
        self.rows = rows = self.logits.rows
        self.stats, self.mix = ByToken(stats, rows + 1), ByToken(mix, streams)
        self.dots = ByToken(dots, dot_count(streams))
        self.grads = T.alloc_shared((rows, LANES), "float32")
        self.factors = T.alloc_shared((MIX + streams, LANES), "float32")
        self.parts = [T.alloc_shared((rows, LANES), "bfloat16") for _ in range(2)]
        self.flat_parts = [T.view(each, (rows * LANES,)) for each in self.parts]
        self.grad_bias = T.alloc_shared((padded(rows),), "float32")
        self.grad_scale = T.alloc_shared((8,), "float32")

    @inline
    def find_logits(self) -> None:
        for gate, first, size in self.logits.gates:
            for i in hardware_loop(size):
                self.logits.set(gate, first + i, self.stats.get(first + i))
        S.mem_bar("VV_ALL")

    def _slope(self, row: Scalar) -> Vector:
        """Unlike `y * (1 - y)`, this keeps its precision where the sigmoid is near 1."""
        logits = S.vld(self.logits.values[row, 0])
        return S.vmul(sigmoid(logits), sigmoid(S.vneg(logits)))

    @inline
    def through_pre(
        self,
        grad_new_pre: ByToken,
        grad_mix: ByToken,
        has_norm: Scalar,
        mixes_by_new_pre: Scalar,
        per_channel: Scalar,
        rms_eps: Scalar,
    ) -> None:
        n, is_normed = self.streams, _everywhere_if(has_norm)
        of_norm = inverse_rms(self.dots.get(2 * n), per_channel, rms_eps)
        inverse = S.vsel(of_norm, S.vdup(1.0, "float32"), is_normed)
        s_dot_u = total([S.vmul(self.mix.get(i), self.dots.get(i)) for i in range(n)])
        overlap = S.vmuls(S.vmul(s_dot_u, inverse), per_channel, is_normed)
        S.vsts(self.factors[INVERSE, 0], inverse)
        S.vsts(self.factors[MINUS_OVERLAP, 0], S.vneg(overlap))
        reaches_gate = _everywhere_if(mixes_by_new_pre)
        for i in hardware_loop(n):
            S.vsts(self.factors[MIX + i, 0], self.mix.get(i))
            along_s = S.vmul(S.vmul(self.dots.get(n + i), inverse), overlap, is_normed)
            of_mix = S.vmul(S.vsub(self.dots.get(i), along_s), inverse)
            grad_mix.put(i, of_mix)
            own = _given(grad_new_pre, i)
            grad = S.vsel(S.vadd(own, of_mix), own, reaches_gate)
            S.vsts(self.grads[i, 0], S.vmul(grad, self._slope(i)))

    @inline
    def through_post(self, grad_post: ByToken, post_scale: Scalar) -> None:
        for i in hardware_loop(self.streams):
            grad = S.vmul(_given(grad_post, i), self._slope(self.streams + i))
            S.vsts(self.grads[self.streams + i, 0], S.vmuls(grad, post_scale))

    @inline
    def take_comb(self, grad_comb: ByToken) -> None:
        for i in hardware_loop(self.streams**2):
            S.vsts(self.grads[2 * self.streams + i, 0], _given(grad_comb, i))

    @inline
    def through_logits(self, count: Scalar, per_value: Scalar) -> None:
        exists, rms_factor = below(0, count), self.stats.get(self.rows)
        by_scale, along_m = S.alloc_var("float32"), S.alloc_var("float32")
        along_m = S.vdup(0.0, "float32")
        for gate, first, size in self.logits.gates:
            by_scale = S.vdup(0.0, "float32")
            factor = S.vmul(self.logits.factor(gate), rms_factor)
            for i in hardware_loop(size):
                grad = S.vld(self.grads[first + i, 0])
                S.vsts(self.grad_bias[first + i], S.vcadd(grad, exists), dist="ONEPT_B32")
                S.vmula(by_scale, grad, self.stats.get(first + i))
                store_parts(*self.flat_parts, (first + i) * LANES, S.vmul(grad, factor))
            S.vsts(self.grad_scale[gate], S.vcadd(by_scale, exists), dist="ONEPT_B32")
            S.vmula(along_m, by_scale, factor)
        shrink = S.vmul(S.vmuls(along_m, per_value), rms_factor)
        S.vsts(self.factors[MINUS_SHRINK, 0], S.vneg(shrink))


@functools.cache
def gates_program(streams: int, gates: int, cores: int) -> Program:
    rows, (tokens, tiles) = Form(streams, gates).rows, T.dynamic("tokens, tiles")

    @T.prim_func
    def mhc_gates_backward(
        grad_product: T.Tensor((2, rows, tokens), "bfloat16"),
        factors: T.Tensor((MIX + streams, tokens), "float32"),
        bias_parts: T.Tensor((tiles, rows), "float32"),
        scale_parts: T.Tensor((tiles, gates), "float32"),
        grad_pre: flat_parameter("grad_pre"),
        stats: flat_parameter("stats"),
        mix: flat_parameter("mix"),
        dots: flat_parameter("dots"),
        grad_new_pre: flat_parameter("grad_new_pre"),
        grad_post: flat_parameter("grad_post"),
        grad_comb: flat_parameter("grad_comb"),
        scale: T.Tensor((gates,), "float32"),
        bias: T.Tensor((rows,), "float32"),
        has_norm: T.int32,
        mixes_by_new_pre: T.int32,
        steps: T.int32,
        per_channel: T.float32,
        per_value: T.float32,
        eps: T.float32,
        rms_eps: T.float32,
        post_scale: T.float32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            tile, grad_mix = _Tile(streams, gates, stats, mix, dots), ByToken(grad_pre, streams)
            of_pre, of_post = ByToken(grad_new_pre, streams), ByToken(grad_post, streams)
            of_comb = ByToken(grad_comb, streams**2)
            sinkhorn = SinkhornBackward(streams, tile.logits, eps, tile.grads)
            with on_pipe("MTE2", _INPUTS):
                tile.logits.load_parameters(scale, bias)

            for turn in T.serial(share(tiles, core, cores)):
                number = materialize(turn * cores + core)
                first, count = number * LANES, materialize(T.min(LANES, tokens - number * LANES))
                with on_pipe("MTE2", _INPUTS):
                    for each in (tile.stats, tile.mix, tile.dots, of_pre, of_post, of_comb):
                        each.load(first, count)
                with on_pipe("V", _INPUTS, _OUTPUTS):
                    with T.SimdVF():
                        tile.find_logits()
                        tile.through_pre(
                            of_pre, grad_mix, has_norm, mixes_by_new_pre, per_channel, rms_eps
                        )
                        if gates > 1:
                            tile.through_post(of_post, post_scale)
                        if gates > 2:
                            tile.take_comb(of_comb)
                    if gates > 2 and grad_comb.shape[0] > 0:
                        sinkhorn.differentiate(steps)
                    with T.SimdVF():
                        tile.through_logits(count, per_value)
                with on_pipe("MTE3", _OUTPUTS):
                    own = slice(first, first + count)
                    for part in (0, 1):
                        write(tile.parts[part][:, :count], grad_product[part, :, own])
                    write(tile.factors[:, :count], factors[:, own])
                    write(tile.grad_bias[:rows], bias_parts[number, :])
                    write(tile.grad_scale[:gates], scale_parts[number, :])
                    grad_mix.store(first, count)

    return mhc_gates_backward
