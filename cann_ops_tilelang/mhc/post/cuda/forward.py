"""The forward pass. For each token, new stream `o` and channel `c`:

    out[o, c] = post[o] * x[c] + sum over i of comb[i, o] * residual[i, c]

A thread loads one vector of `x` and of each old stream, and stores one vector of each new stream.
"""

from collections.abc import Sequence

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Expr, materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.post.form import Form

from .vectors import Vectors, load_rows, load_weights, store_rows

# Small CTAs in address order run at the speed of a copy. Cache hints gained nothing.
_THREADS = 128


def forward_program(form: Form, aligned: bool, arch: str) -> Program:
    """For the identity, the kernel takes None for `comb`."""
    streams, mixes, x_dtype, streams_dtype = form
    vectors = Vectors.of(VECTOR // 2 if form.has_fp32_rows else VECTOR, aligned)
    tokens, channels = T.dynamic("tokens"), vectors.channels

    @T.prim_func
    def mhc_post(
        x: T.Tensor((tokens, channels), x_dtype),
        residual: T.Tensor((tokens, streams, channels), streams_dtype),
        post: T.Tensor((tokens, streams), T.float32),
        comb: T.Tensor((tokens, streams, streams), T.float32),
        out: T.Tensor((tokens, streams, channels), streams_dtype),
    ) -> None:
        tiles = T.ceildiv(vectors.count, _THREADS)
        with T.Kernel(tokens * tiles, threads=_THREADS) as cta:
            token = materialize(T.truncdiv(cta, tiles))
            vector = materialize(
                materialize(cta - token * tiles) * _THREADS + T.get_thread_binding()
            )
            sums = T.alloc_local((streams, vectors.width), T.float32)
            pdl_wait(arch)
            if vector < vectors.count:
                sources = load_rows(vectors, token, vector, x, residual)
                weights = load_weights(token, post, comb if mixes else None)
                for target in tuple(range(streams)):
                    column = [weights[1 + row, target] for row in range(streams if mixes else 0)]
                    for i in T.unroll(vectors.width):
                        old = [sources[1 + row, i] for row in range(streams)]
                        sums[target, i] = new_stream(
                            target, sources[0, i], old, weights[0, target], column
                        )
                store_rows(vectors, token, vector, sums, streams=out)

    return mhc_post


def new_stream(
    target: int, x: Expr, streams: Sequence[Expr], post: Expr, comb: Sequence[Expr]
) -> Expr:
    """One channel of it. `comb` is its column, and empty for the identity.

    The roundings are spelled out, because `mhc_post_pre` promises the same bits.
    """
    total = T.fma(post, x, T.fmul(comb[0], streams[0]) if comb else streams[target])
    for weight, stream in zip(comb[1:], streams[1:], strict=False):
        total = T.fma(weight, stream, total)
    return total
