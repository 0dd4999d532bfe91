"""The gradient of `comb`'s logits, with a token in each lane.

The rounds have not converged, so each step `B = A / d` is undone by itself, from the last on:

    dA = (dB - sum over the line of dB * B) / d        A = B * d

UB keeps the divisors d of one *segment* of steps. For each further segment, the steps up to its end
run again.
"""

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    hardware_loop,
    materialize,
    short,
)
from cann_ops_tilelang.mhc.pre.ascend.lanes import Logits, Sinkhorn, reciprocal, total

_SEGMENT = 40  # steps: an even number, and enough for the 20 iterations of models


class SinkhornBackward(Sinkhorn):
    """`grads` has rows like the logits'. Those of `comb` come in as its gradient."""

    def __init__(self, streams: int, logits: Logits, eps: Scalar, grads: Buffer) -> None:
        super().__init__(streams, logits, eps)
        self.grads = grads
        self.divisors = T.alloc_shared((_SEGMENT, streams, LANES), "float32")

    def _in_grads(self, entry: Scalar) -> Buffer:
        return self.grads[2 * self.streams + entry, 0]

    @inline
    def differentiate(self, steps: Scalar) -> None:
        with T.SimdVF():
            self.softmax()
        segments = materialize(T.ceildiv(steps, _SEGMENT))
        for undone in T.serial(segments):
            with T.SimdVF():
                self.start()
            for segment in T.serial(segments - undone):
                count = materialize(T.min(_SEGMENT, steps - segment * _SEGMENT))
                with T.SimdVF():
                    self.run(count, self.divisors)
            last = materialize(T.min(_SEGMENT, steps - (segments - undone - 1) * _SEGMENT) - 1)
            with T.SimdVF():
                self._undo(last)
        with T.SimdVF():
            self._undo_softmax()

    @inline
    def _undo(self, last: Scalar) -> None:
        terms = S.alloc_local((self.streams,), "float32")
        grads = S.alloc_local((self.streams,), "float32")
        for undone in hardware_loop(last + 1):
            step = short(last - undone)
            for line in hardware_loop(self.streams):
                for k in self.each:
                    terms[k] = S.vld(self.matrix[self.entry(step, line, k), 0])
                    grads[k] = S.vld(self._in_grads(self.entry(step, line, k)))
                dot = total([S.vmul(terms[k], grads[k]) for k in self.each])
                divisor = S.vld(self.divisors[step, line, 0])
                factor = reciprocal(divisor)
                for k in self.each:
                    entry = self.entry(step, line, k)
                    S.vsts(self._in_grads(entry), S.vmul(S.vsub(grads[k], dot), factor))
                    S.vsts(self.matrix[entry, 0], S.vmul(terms[k], divisor))
            S.mem_bar("VV_ALL")

    @inline
    def _undo_softmax(self) -> None:
        terms = S.alloc_local((self.streams,), "float32")
        grads = S.alloc_local((self.streams,), "float32")
        for row in hardware_loop(self.streams):
            for k in self.each:
                terms[k] = S.vld(self.in_logits(row * self.streams + k))
                grads[k] = S.vld(self._in_grads(row * self.streams + k))
            dot = total([S.vmul(terms[k], grads[k]) for k in self.each])
            for k in self.each:
                S.vsts(
                    self._in_grads(row * self.streams + k), S.vmul(S.vsub(grads[k], dot), terms[k])
                )
