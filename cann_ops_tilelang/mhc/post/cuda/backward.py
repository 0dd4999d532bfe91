"""The backward pass. For each token, with `i` an old stream, `o` a new one and `c` a channel:

    grad_x[c]           = sum over o of post[o] * grad_out[o, c]
    grad_residual[i, c] = sum over o of comb[i, o] * grad_out[o, c]
    grad_post[o]        = sum over c of x[c] * grad_out[o, c]
    grad_comb[i, o]     = sum over c of residual[i, c] * grad_out[o, c]

A CTA has a whole token, so the sums over channels need no atomics and are deterministic.
"""

import math

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.post.form import Form

from .plan import FEW_STREAMS, RESIDENT_THREADS
from .sums import sum_over_cta
from .vectors import Vectors, load_rows, load_weights, store_rows


def backward_program(form: Form, aligned: bool, threads: int, arch: str) -> Program:
    """For the identity, the kernel takes None for `residual`, `comb` and their gradients."""
    streams, mixes, x_dtype, streams_dtype = form
    # A lean kernel fits in 128 registers, so that `RESIDENT_THREADS` fit on an SM.
    is_lean = aligned and (streams <= FEW_STREAMS or not mixes)
    vectors = Vectors.of(VECTOR if is_lean and not form.has_fp32_rows else VECTOR // 2, aligned)
    tokens, channels = T.dynamic("tokens"), vectors.channels
    rows = 1 + streams * mixes  # the sources: `x`, and the old streams if they are mixed
    padded_weights = 32 * math.ceil(rows * streams / 32)

    @T.prim_func
    def mhc_post_backward(
        x: T.Tensor((tokens, channels), x_dtype),
        post: T.Tensor((tokens, streams), T.float32),
        residual: T.Tensor((tokens, streams, channels), streams_dtype),
        comb: T.Tensor((tokens, streams, streams), T.float32),
        grad_out: T.Tensor((tokens, streams, channels), streams_dtype),
        grad_x: T.Tensor((tokens, channels), x_dtype),
        grad_post: T.Tensor((tokens, streams), T.float32),
        grad_residual: T.Tensor((tokens, streams, channels), streams_dtype),
        grad_comb: T.Tensor((tokens, streams, streams), T.float32),
    ) -> None:
        with T.Kernel(tokens, threads=threads) as token:
            T.annotate_min_blocks_per_sm(RESIDENT_THREADS // threads if is_lean else 1)
            thread = T.get_thread_binding()
            grad_sources = T.alloc_local((rows, vectors.width), T.float32)
            grad_weights = T.alloc_local((padded_weights,), T.float32)
            T.clear(grad_weights)
            pdl_wait(arch)
            weights = load_weights(token, post, comb if mixes else None)

            vector = T.alloc_var(T.int32)
            vector = thread
            while vector < vectors.count:
                grads = load_rows(vectors, token, vector, streams=grad_out)
                sources = load_rows(vectors, token, vector, x, residual if mixes else None)
                for row in T.unroll(rows):
                    for i in T.unroll(vectors.width):
                        grad_sources[row, i] = 0
                        for target in T.unroll(streams):
                            grad_sources[row, i] += weights[row, target] * grads[target, i]
                            grad_weights[row * streams + target] += (
                                sources[row, i] * grads[target, i]
                            )
                store_rows(
                    vectors, token, vector, grad_sources, grad_x, grad_residual if mixes else None
                )
                vector += threads

            total = sum_over_cta(grad_weights, threads)
            if thread < streams:
                grad_post[token, thread] = total
            elif mixes and thread < rows * streams:
                grad_comb[token, thread // streams - 1, thread % streams] = total

    return mhc_post_backward
