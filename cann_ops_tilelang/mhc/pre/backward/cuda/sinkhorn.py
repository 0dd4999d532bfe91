"""The gradient of `comb`'s logits, with a token in the registers of each thread.

The rounds have not converged, so each division `B = A / d`, where `d` is `eps` plus the sum of `A`
along an axis, is differentiated by itself:

    grad_A = (grad_B - sum along the axis of grad_B * B) / d

The rounds run again and keep only each `1 / d`. On the way back, `A = B * d` restores the rest.

This is one long chain of dependent steps, which needs few threads and nothing from the streams. So
it is launched first, and `dots` runs beside it.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.pre.cuda.gates import (
    COLUMNS,
    ROWS,
    divide_by_sums,
    softmax_rows,
    tree_sum,
)

from .form import Form

_THREADS = 64
# The reciprocals that a thread keeps in local memory, of which it has 1 KiB by default. That is 24
# rounds of four streams. More are undone in stretches, each of which runs the earlier ones again.
_KEPT = 192


def sinkhorn_program(form: Form, arch: str) -> Program:
    streams, rows, tokens = form.streams, form.rows, T.dynamic("tokens")

    @T.prim_func
    def mhc_pre_backward_sinkhorn(
        stats: T.Tensor((tokens, rows + 1), T.float32),
        scale: T.Tensor((3,), T.float32),
        bias: T.Tensor((rows,), T.float32),
        grad_comb: T.Tensor((tokens, streams, streams), T.float32),
        grad_logits: T.Tensor((streams, streams, tokens), T.float32),
        iterations: T.int32,
        eps: T.float32,
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, _THREADS), threads=_THREADS) as cta:
            token = materialize(cta * _THREADS + T.get_thread_binding())
            softmax = T.alloc_local((streams, streams), T.float32)
            grad = T.alloc_local((streams, streams), T.float32)
            pdl_wait(arch)
            if token < tokens:
                for i in T.unroll(streams):
                    for j in T.unroll(streams):
                        row = (2 + i) * streams + j
                        softmax[i, j] = scale[2] * stats[token, row] + bias[row]
                        grad[i, j] = grad_comb[token, i, j]
                softmax_rows(softmax)
                _undo_rounds(softmax, grad, iterations, eps)
                for i in T.unroll(streams):
                    overlap = materialize(_overlap(grad, softmax, ROWS, i))
                    for j in T.unroll(streams):
                        grad_logits[i, j, token] = softmax[i, j] * (grad[i, j] - overlap)

    return mhc_pre_backward_sinkhorn


@T.macro
def _undo_rounds(softmax: Buffer, grad: Buffer, iterations: Expr, eps: Expr) -> None:
    """`grad` turns from the gradient of `comb` into that of the `softmax`."""
    streams = int(grad.shape[0])
    kept_rounds = _KEPT // (2 * streams)
    comb = T.alloc_local((streams, streams), T.float32)
    kept = T.alloc_local((kept_rounds, 2, streams), T.float32)
    left, at = T.alloc_var(T.int32), T.alloc_var(T.int32)
    left = iterations
    while left > 0:
        for i in T.unroll(streams):
            for j in T.unroll(streams):
                comb[i, j] = softmax[i, j] + eps
        first_kept = materialize(T.max(left - kept_rounds, 0))
        at = 0
        while at < left:
            slot = materialize(T.max(at - first_kept, 0))
            if at > 0:
                _divide(comb, ROWS, eps, kept, slot)
            _divide(comb, COLUMNS, eps, kept, slot)
            at += 1
        while at > first_kept:
            at -= 1
            _undo(comb, grad, COLUMNS, kept, at - first_kept)
            if at > 0:
                _undo(comb, grad, ROWS, kept, at - first_kept)
        left = first_kept


@T.macro
def _divide(comb: Buffer, axis: int, eps: Expr, kept: Buffer, slot: Expr) -> None:
    reciprocals = divide_by_sums(comb, axis, eps)
    for line in T.unroll(comb.shape[0]):
        kept[slot, axis, line] = reciprocals[line]


@T.macro
def _undo(comb: Buffer, grad: Buffer, axis: int, kept: Buffer, slot: Expr) -> None:
    for line in T.unroll(comb.shape[0]):
        reciprocal = materialize(kept[slot, axis, line])
        divisor = materialize(T.fast_rcp(reciprocal))
        overlap = materialize(_overlap(grad, comb, axis, line))
        for i in T.unroll(comb.shape[0]):
            grad[_place(axis, line, i)] = (grad[_place(axis, line, i)] - overlap) * reciprocal
            comb[_place(axis, line, i)] *= divisor


def _place(axis: int, line: Expr, i: Expr) -> tuple[Expr, Expr]:
    return (line, i) if axis == ROWS else (i, line)


def _overlap(a: Buffer, b: Buffer, axis: int, line: Expr) -> Expr:
    places = [_place(axis, line, i) for i in range(int(a.shape[0]))]
    return tree_sum([a[place] * b[place] for place in places])
