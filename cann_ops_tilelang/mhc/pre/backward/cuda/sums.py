"""The gradients of the parameters, from the parts that other CTAs have left, in a fixed order.

    grad_weight, grad_norm_weight = sum over the splits of `project`
    grad_bias, grad_scale         = sum over the CTAs of `gates`

The first CTAs each have one value of the last two. In the others, a thread has a vector.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.post.cuda.sums import sum_over_cta

from .form import Form

_THREADS = 256
_WIDTH = 4


def sums_program(form: Form, arch: str) -> Program:
    rows, wanted = form.rows, form.wanted
    gate_ctas = (rows + form.gates) * form.sums_gates
    weight_rows = rows * form.streams * wanted.weight
    # A launch finds a size in the first tensor that has it, so those that may be None share none.
    splits, norm_splits, parts = map(T.dynamic, ("splits", "norm_splits", "parts"))
    channels, norm_channels = (T.dynamic(name) * VECTOR for name in ("vectors", "norm_vectors"))
    present = channels if wanted.weight else norm_channels if wanted.norm_weight else VECTOR
    row_vectors = present // _WIDTH

    @T.prim_func
    def mhc_pre_backward_sums(
        weight_parts: T.Tensor((splits, rows, form.streams, channels), T.float32),
        norm_parts: T.Tensor((norm_splits, norm_channels), T.float32),
        gate_parts: T.Tensor((rows + form.gates, parts), T.float32),
        grad_weight: T.Tensor((rows, form.streams, channels), form.weight_dtype),
        grad_norm_weight: T.Tensor((1, norm_channels), form.norm_dtype or T.float32),
        grad_bias: T.Tensor((rows,), T.float32),
        grad_scale: T.Tensor((form.gates,), T.float32),
    ) -> None:
        row_ctas = T.ceildiv(row_vectors, _THREADS)
        grid = gate_ctas + (weight_rows + wanted.norm_weight) * row_ctas
        with T.Kernel(grid, threads=_THREADS) as cta:
            thread = T.get_thread_binding()
            pdl_wait(arch)
            if form.sums_gates and cta < gate_ctas:
                total = _sum_row(gate_parts, cta)
                if wanted.bias and thread == 0 and cta < rows:
                    grad_bias[cta] = total
                if wanted.scale and thread == 0 and cta >= rows:
                    grad_scale[cta - rows] = total
            else:
                row = materialize(T.truncdiv(cta - gate_ctas, row_ctas))
                vector = materialize((cta - gate_ctas - row * row_ctas) * _THREADS + thread)
                if wanted.weight and row < weight_rows and vector < row_vectors:
                    place = row // form.streams, row % form.streams
                    _sum_splits(weight_parts, place, grad_weight, place, vector)
                if wanted.norm_weight and row == weight_rows and vector < row_vectors:
                    _sum_splits(norm_parts, (), grad_norm_weight, (0,), vector)

    return mhc_pre_backward_sums


@T.macro
def _sum_row(parts: Buffer, row: Expr) -> Expr:
    """Thread 0 gets it."""
    sums = T.alloc_local((32,), T.float32)
    T.clear(sums)
    column = T.alloc_var(T.int32)
    column = T.get_thread_binding()
    while column < parts.shape[1]:
        sums[0] += parts[row, column]
        column += _THREADS
    return sum_over_cta(sums, _THREADS)


@T.macro
def _sum_splits(parts: Buffer, row: Index, target: Buffer, target_row: Index, vector: Expr) -> None:
    total, part = T.alloc_local((_WIDTH,), T.float32), T.alloc_local((_WIDTH,), T.float32)
    T.clear(total)
    for split in T.serial(parts.shape[0]):
        for i in T.vectorized(_WIDTH):
            part[i] = parts[(split, *row, vector * _WIDTH + i)]
        for i in T.unroll(_WIDTH):
            total[i] += part[i]
    for i in T.vectorized(_WIDTH):
        target[(*target_row, vector * _WIDTH + i)] = total[i]
