"""From the gradients of a token's gates to that of its projection. A thread has a token.

With `m = s * W r` and `s` from `stats`, and with `h` and `y` as in `dots.py`:

    inverse      = 1 / sqrt(<y, y> / C + rms_eps)
    overlap      = inverse * <h, y> / C
    grad_mix[i]  = inverse * (<h, r[i]> - overlap * inverse * <y, r[i]>)
    grad_logits  = back through the sigmoids, or for `comb` from `sinkhorn.py`
    grad_product = s * scale * grad_logits
    shrink       = s * <grad_product, m> / (n C)

Without the norm, `inverse` is 1 and `overlap` 0. The factors of `project.py` are `grad_product`,
`inverse * mix`, `shrink` and `overlap`. A CTA also sums its tokens' shares in the gradients of
`bias` and `scale`, which are `grad_logits`, and for each gate `<grad_logits, m>`.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import tf32
from cann_ops_tilelang._cuda.primitives import Expr, materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.mhc.post.cuda.sums import sum_over_cta

from .form import Factors, Form
from .plan import GATES_THREADS


def gates_program(form: Form, arch: str) -> Program:
    streams, rows, given, at = form.streams, form.rows, form.given, Factors.of(form)
    tokens, ctas = T.dynamic("tokens"), T.dynamic("ctas")
    shares = rows + form.gates
    rows_and_gates = tuple((row, min(row // streams, 2)) for row in range(rows))

    @T.prim_func
    def mhc_pre_backward_gates(
        stats: T.Tensor((tokens, rows + 1), T.float32),
        scale: T.Tensor((form.gates,), T.float32),
        bias: T.Tensor((rows,), T.float32),
        mix: T.Tensor((tokens, streams), T.float32),
        dots: T.Tensor((tokens, form.dots), T.float32),
        grad_post: T.Tensor((tokens, streams), T.float32),
        grad_comb_logits: T.Tensor((streams, streams, tokens), T.float32),
        grad_new_pre: T.Tensor((tokens, streams), T.float32),
        grad_pre: T.Tensor((tokens, streams), T.float32),
        factors: T.Tensor((tokens, at.length), T.float32),
        gate_parts: T.Tensor((shares, ctas), T.float32),
        rms_eps: T.float32,
        post_scale: T.float32,
        per_channel: T.float32,
    ) -> None:
        grid = T.ceildiv(tokens, GATES_THREADS)
        with T.Kernel(grid, threads=GATES_THREADS, prelude=tf32.PRELUDE) as cta:
            thread = T.get_thread_binding()
            exists = cta * GATES_THREADS + thread < tokens
            token = materialize(T.min(cta * GATES_THREADS + thread, tokens - 1))
            projection = T.alloc_local((rows + 1,), T.float32)
            logits = T.alloc_local((rows,), T.float32)
            # The gradients of the logits, and then the token's shares in that of `scale`.
            grads = T.alloc_local((32 * ceil_div(shares, 32),), T.float32)
            row_of_factors = T.alloc_local((at.length,), T.float32)
            T.clear(grads)
            T.clear(row_of_factors)

            # Any kernel before this one in the pass has waited for all but its own results.
            if not (form.runs_dots or given.comb):
                pdl_wait(arch)
            for i in T.unroll(rows + 1):
                projection[i] = stats[token, i]
            for row, gate in rows_and_gates:
                logits[row] = scale[gate] * projection[row] + bias[row]
            if given.post:
                for i in T.unroll(streams):
                    slope = _sigmoid_slope(logits[streams + i])
                    grads[streams + i] = grad_post[token, i] * slope * post_scale
            for i in T.unroll(streams):
                if given.new_pre:
                    grads[i] = grad_new_pre[token, i]
                if given.x:
                    row_of_factors[at.mix + i] = mix[token, i]

            if form.runs_dots or given.comb:
                pdl_wait(arch)
            if given.comb:
                for i in T.unroll(streams * streams):
                    grads[2 * streams + i] = grad_comb_logits[i // streams, i % streams, token]
            if form.runs_dots:
                sums = T.alloc_local((form.dots,), T.float32)
                for i in T.unroll(form.dots):
                    sums[i] = dots[token, i]
                if form.has_norm:
                    inverse = materialize(T.rsqrt(sums[2 * streams] * per_channel + rms_eps))
                    overlap = materialize(inverse * sums[2 * streams + 1] * per_channel)
                    row_of_factors[at.overlap] = overlap
                    for i in T.unroll(streams):
                        row_of_factors[at.mix + i] *= inverse
                        sums[i] = inverse * (sums[i] - overlap * (inverse * sums[streams + i]))
                for i in T.unroll(streams):
                    if not form.has_pre:
                        grads[i] += sums[i]
                    elif form.wanted.pre and exists:
                        grad_pre[token, i] = sums[i]
            for i in T.unroll(streams):
                grads[i] *= _sigmoid_slope(logits[i])

            for row, gate in rows_and_gates:
                grads[rows + gate] += grads[row] * projection[row]
                grad_product = materialize(grads[row] * scale[gate] * projection[rows])
                row_of_factors[row] = tf32.rounded(grad_product)
                row_of_factors[at.shrink] += grad_product * projection[row]
            row_of_factors[at.shrink] *= projection[rows] * per_channel * (1 / streams)
            if form.runs_project and exists:
                for first in T.unroll(0, at.length, 4):
                    for i in T.vectorized(4):
                        factors[token, first + i] = row_of_factors[first + i]

            if form.sums_gates:
                for first in tuple(range(0, shares, 32)):
                    some = T.alloc_local((32,), T.float32)
                    for i in T.unroll(32):
                        some[i] = T.Select(exists, grads[first + i], 0.0)
                    total = sum_over_cta(some, GATES_THREADS)
                    if first + thread < shares:
                        gate_parts[first + thread, cta] = total

    return mhc_pre_backward_gates


def _sigmoid_slope(logit: Expr) -> Expr:
    """`sigmoid * (1 - sigmoid)`, which as written would cancel for a large logit."""
    small = T.exp(-T.abs(logit))
    return small * T.fast_rcp((1 + small) * (1 + small))
