"""The forward pass: a thread loads one vector of every row, then stores one of every new stream."""

import tilelang.language as T

from cann_ops_tilelang._cuda import Program
from cann_ops_tilelang._cuda.primitives import follow_previous_kernel, pinned
from cann_ops_tilelang._cuda.tiles import VECTOR

from .vectors import Vectors, load_rows, load_weights, store_rows

# Small CTAs in address order run at the speed of a copy. Cache hints gained nothing.
_THREADS = 128


def forward_program(streams: int, mixes: bool, aligned: bool, arch: str) -> Program:
    """Unless it `mixes`, the kernel takes None for `comb`."""
    vectors = Vectors.of(VECTOR, aligned)
    tokens, channels = T.dynamic("tokens"), vectors.channels

    @T.prim_func
    def mhc_post(
        x: T.Tensor((tokens, channels), T.bfloat16),
        residual: T.Tensor((tokens, streams, channels), T.bfloat16),
        post: T.Tensor((tokens, streams), T.float32),
        comb: T.Tensor((tokens, streams, streams), T.float32),
        out: T.Tensor((tokens, streams, channels), T.bfloat16),
    ) -> None:
        tiles = T.ceildiv(vectors.count, _THREADS)
        with T.Kernel(tokens * tiles, threads=_THREADS) as cta:
            token = pinned(T.truncdiv(cta, tiles))
            vector = pinned(pinned(cta - token * tiles) * _THREADS + T.get_thread_binding())
            sums = T.alloc_local((streams, VECTOR), T.float32)
            follow_previous_kernel(arch)
            if vector < vectors.count:
                sources = load_rows(vectors, token, vector, x, residual)
                weights = load_weights(token, post, comb if mixes else None)
                for target in T.unroll(streams):
                    for i in T.unroll(VECTOR):
                        sums[target, i] = weights[0, target] * sources[0, i]
                        if mixes:
                            for stream in T.unroll(streams):
                                sums[target, i] += (
                                    weights[1 + stream, target] * sources[1 + stream, i]
                                )
                        else:
                            sums[target, i] += sources[1 + target, i]
                store_rows(vectors, token, vector, sums, streams=out)

    return mhc_post
