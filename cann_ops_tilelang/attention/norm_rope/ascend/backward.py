"""The backward pass with a norm. For each row, with `grad` the opposite rotation of `grad_out`:

    scale  = rsqrt(mean(x * x) + eps)
    grad_x = scale * (grad - x * scale * scale * mean(grad * x))

The pipeline is that of the forward pass, and `grad_x` replaces `x` in UB.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.floats import store_floats
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.norm_rope.form import Form

from . import rows
from .rows import STAGES


@functools.cache
def backward_program(form: Form, cores: int) -> Program:
    """`direction` is that of the forward pass."""
    tokens, heads = T.dynamic("tokens, heads")
    token_stride, head_stride, grad_token_stride, grad_head_stride = T.dynamic(
        "token_stride, head_stride, grad_token_stride, grad_head_stride", "int64"
    )
    shape = tokens, heads, form.dim

    @T.prim_func
    def norm_rope_backward(
        x: T.StridedTensor(shape, (token_stride, head_stride, 1), form.dtype),
        grad_out: T.StridedTensor(shape, (grad_token_stride, grad_head_stride, 1), form.dtype),
        cos: T.Tensor((tokens, form.rope_dim), form.angles_dtype),
        sin: T.Tensor((tokens, form.rope_dim), form.angles_dtype),
        eps: T.float32,
        direction: T.float32,
        grad_x: T.Tensor(shape, form.dtype),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            pieces, grads = rows.alloc_pieces(form), rows.alloc_pieces(form)
            angles = rows.Angles(form, materialize(-direction))
            items = tokens * T.ceildiv(heads, rows.heads_at_once(form))

            for turn in T.serial(share(items, core, cores)):
                item = rows.WorkItem(form, heads, turn * cores + core)
                stage = turn % STAGES  # and its mutex
                with on_pipe("MTE2", stage):
                    rows.load_rows(pieces, stage, x, item)
                    rows.load_rows(grads, stage, grad_out, item)
                    angles.load(stage, cos, sin, item)
                with on_pipe("V", stage), T.SimdVF():
                    words = S.pset(32)
                    for head in hardware_loop(item.count):
                        scale = rows.inverse_rms(pieces, stage, head, eps)
                        product = rows.mean_product(pieces, grads, stage, head, angles)
                        along = S.vmul(S.vmul(product, scale), scale)
                        for piece, grad in tuple(zip(pieces, grads, strict=True)):
                            for i in hardware_loop(piece.registers):
                                place = stage, head, i * LANES
                                parallel = S.vmul(piece.read(*place, None), along)
                                result = S.vmul(S.vsub(grad.read(*place, angles), parallel), scale)
                                store_floats(piece.staged, place, result, words)
                with on_pipe("MTE3", stage):
                    rows.store_rows(pieces, stage, grad_x, item)

    return norm_rope_backward
