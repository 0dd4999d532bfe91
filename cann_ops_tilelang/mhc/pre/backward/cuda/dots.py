"""The first pass over the streams, for the sums over a token's channels that its gates wait for.

With `r[i]` a stream, `y = sum over i of mix[i] * r[i]`, and `h = grad_x * norm_weight`:

    dots = <h, r[0]> ... <h, r[n-1]>,   <y, r[0]> ... <y, r[n-1]>,   <y, y>,   <h, y>

Without the norm, `h` is `grad_x`, and there are only the first n. A CTA has a whole token.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import materialize, pdl_trigger, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.post.cuda.sums import sum_over_cta
from cann_ops_tilelang.mhc.post.cuda.vectors import Vectors, load_rows, load_weights

from .form import Form

_THREADS = 128


def dots_program(form: Form, arch: str) -> Program:
    streams, has_norm = form.streams, form.has_norm
    vectors = Vectors.of(VECTOR // 2 if form.dtype == "float32" else VECTOR, aligned=True)
    tokens, channels = T.dynamic("tokens"), vectors.channels

    @T.prim_func
    def mhc_pre_backward_dots(
        residual: T.Tensor((tokens, streams, channels), form.dtype),
        grad_x: T.Tensor((tokens, channels), form.dtype),
        mix: T.Tensor((tokens, streams), T.float32),
        norm_weight: T.Tensor((1, channels), form.norm_dtype or T.float32),
        dots: T.Tensor((tokens, form.dots), T.float32),
    ) -> None:
        with T.Kernel(tokens, threads=_THREADS) as token:
            thread = T.get_thread_binding()
            sums = T.alloc_local((32,), T.float32)
            T.clear(sums)
            # `sinkhorn` has waited for the inputs, and goes on beside this kernel. The last CTA
            # waits for it, so that the wait of the next kernel covers both.
            if form.given.comb and token < tokens - 1:
                pdl_trigger(arch)
            else:
                pdl_wait(arch)
            if has_norm:
                weights = load_weights(token, mix)

            vector = T.alloc_var(T.int32)
            vector = thread
            while vector < vectors.count:
                rows = load_rows(vectors, token, vector, grad_x, residual)
                if has_norm:
                    gains = load_rows(vectors, 0, vector, norm_weight)
                for i in T.unroll(vectors.width):
                    h = materialize(rows[0, i] * gains[0, i] if has_norm else rows[0, i])
                    for stream in T.unroll(streams):
                        sums[stream] += h * rows[1 + stream, i]
                    if has_norm:
                        y = T.alloc_var(T.float32)
                        y = 0
                        for stream in T.unroll(streams):
                            y += weights[0, stream] * rows[1 + stream, i]
                        for stream in T.unroll(streams):
                            sums[streams + stream] += y * rows[1 + stream, i]
                        sums[2 * streams] += y * y
                        sums[2 * streams + 1] += h * y
                vector += _THREADS

            total = sum_over_cta(sums, _THREADS)
            if thread < form.dots:
                dots[token, thread] = total

    return mhc_pre_backward_dots
