"""The backward pass with a norm. For each row, with `grad` the opposite rotation of `grad_out`:

scale  = rsqrt(mean(x * x) + eps)
normed = scale * x
grad_x = scale * (grad - normed * mean(grad * normed))
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.norm_rope.form import Form

from .rows import THREADS, Layout, inverse_rms, load_row, mean_product, own_row, rotate, store_row


def backward_program(form: Form, arch: str) -> Program:
    """`direction` is that of the forward pass."""
    tokens, heads = T.dynamic("tokens, heads")
    token_stride, head_stride, grad_token_stride, grad_head_stride = T.dynamic(
        "token_stride, head_stride, grad_token_stride, grad_head_stride", T.int64
    )
    layout, shape = Layout(form), (tokens, heads, form.dim)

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
        with T.Kernel(layout.ctas(x), threads=THREADS) as cta:
            for stride in (token_stride, head_stride, grad_token_stride, grad_head_stride):
                T.assume(stride % layout.vector == 0)
            row = own_row(layout, cta, x)
            pdl_wait(arch)
            values, grad = load_row(row, x), load_row(row, grad_out)
            rotate(row, grad, cos, sin, -direction)
            scale = inverse_rms(layout, values, eps)
            for turn in T.unroll(layout.turns):
                for i in T.unroll(layout.vector):
                    values[turn, i] *= scale
            along = mean_product(layout, grad, values)
            for turn in T.unroll(layout.turns):
                for i in T.unroll(layout.vector):
                    grad[turn, i] -= values[turn, i] * along
            store_row(row, grad_x, grad, scale)

    return norm_rope_backward
