"""The forward pass. For each row, with `(a, b)` a pair of its last columns:

scale  = rsqrt(mean(x * x) + eps), or 1 without a norm
out    = scale * x, with each (a, b) turned into (a cos - b sin, b cos + a sin)
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.norm_rope.form import Form

from .rows import THREADS, Layout, inverse_rms, load_row, own_row, rotate, store_row


def forward_program(form: Form, in_place: bool, arch: str) -> Program:
    """In place, the kernel takes None for `out`, and skips the columns that don't change."""
    tokens, heads = T.dynamic("tokens, heads")
    token_stride, head_stride = T.dynamic("token_stride, head_stride", T.int64)
    layout = Layout(form, form.rope_start if in_place and not form.norms else 0)

    @T.prim_func
    def norm_rope(
        x: T.StridedTensor((tokens, heads, form.dim), (token_stride, head_stride, 1), form.dtype),
        cos: T.Tensor((tokens, form.rope_dim), form.angles_dtype),
        sin: T.Tensor((tokens, form.rope_dim), form.angles_dtype),
        eps: T.float32,
        direction: T.float32,
        out: T.Tensor((tokens, heads, form.dim), form.dtype),
    ) -> None:
        with T.Kernel(layout.ctas(x), threads=THREADS) as cta:
            T.assume(token_stride % layout.vector == 0)
            T.assume(head_stride % layout.vector == 0)
            row = own_row(layout, cta, x)
            pdl_wait(arch)
            values = load_row(row, x)
            scale = inverse_rms(layout, values, eps) if form.norms else 1
            rotate(row, values, cos, sin, direction)
            store_row(row, x if in_place else out, values, scale)

    return norm_rope
