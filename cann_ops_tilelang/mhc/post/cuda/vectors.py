"""A vector is the few channels of each of a token's rows that one thread holds in registers."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr

RowIndex = tuple[Expr, ...]  # all of a tensor's indices but the last


@dataclass(frozen=True)
class Vectors:
    """How rows of `channels` are cut into vectors of `width`.

    If `aligned`, a vector is one access. Otherwise rows start anywhere, so a vector's channels
    lie `count` apart, and the accesses of neighbouring threads still coalesce.
    """

    width: int
    aligned: bool
    channels: Expr

    @classmethod
    def of(cls, width: int, aligned: bool) -> "Vectors":
        channels = T.dynamic("vectors") * VECTOR if aligned else T.dynamic("channels")
        return cls(width, aligned, channels)

    @property
    def count(self) -> Expr:
        return T.ceildiv(self.channels, self.width)


@T.macro
def load_rows(
    vectors: Vectors, token: Expr, vector: Expr, first: Buffer = None, streams: Buffer = None
) -> Buffer:
    """A vector of the token's row of `first`, then of each of its rows of `streams`, in FP32."""
    rows = _rows(token, first, streams)
    values = T.alloc_local((len(rows), vectors.width), T.float32)
    for r, (tensor, row) in tuple(enumerate(rows)):
        narrow = T.alloc_local((vectors.width,), tensor.dtype)
        if vectors.aligned:
            for i in T.vectorized(vectors.width):
                narrow[i] = tensor[(*row, vector * vectors.width + i)]
        else:
            for i in T.unroll(vectors.width):
                channel = vector + i * vectors.count
                narrow[i] = T.if_then_else(channel < vectors.channels, tensor[(*row, channel)], 0)
        for i in T.unroll(vectors.width):
            values[r, i] = narrow[i]
    return values


@T.macro
def store_rows(
    vectors: Vectors,
    token: Expr,
    vector: Expr,
    values: Buffer,
    first: Buffer = None,
    streams: Buffer = None,
) -> None:
    """The reverse of `load_rows`."""
    for r, (tensor, row) in tuple(enumerate(_rows(token, first, streams))):
        narrow = T.alloc_local((vectors.width,), tensor.dtype)
        for i in T.vectorized(vectors.width):
            narrow[i] = values[r, i]
        if vectors.aligned:
            for i in T.vectorized(vectors.width):
                tensor[(*row, vector * vectors.width + i)] = narrow[i]
        else:
            for i in T.unroll(vectors.width):
                channel = vector + i * vectors.count
                if channel < vectors.channels:
                    tensor[(*row, channel)] = narrow[i]


@T.macro
def load_weights(token: Expr, post: Buffer, comb: Buffer = None) -> Buffer:
    """The token's `post`, then its rows of `comb`: the weight of each source in each new stream."""
    rows, streams = _rows(token, post, comb), int(post.shape[1])
    weights = T.alloc_local((len(rows), streams), T.float32)
    for r, (tensor, row) in tuple(enumerate(rows)):
        for target in T.unroll(streams) if streams % 2 else T.vectorized(streams):
            weights[r, target] = tensor[(*row, target)]
    return weights


def _rows(token: Expr, first: Buffer, streams: Buffer) -> list[tuple[Buffer, RowIndex]]:
    rows: list[tuple[Buffer, RowIndex]] = [] if first is None else [(first, (token,))]
    if streams is not None:
        rows += [(streams, (token, stream)) for stream in range(int(streams.shape[1]))]
    return rows
