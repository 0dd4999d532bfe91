"""Q, K and V (the *states*) as kernel parameters, which are read in place at any strides."""

from collections.abc import Sequence

import tilelang.language as T
from tilelang.language.proxy import BaseTensorProxy

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize


def parameter(name: str, shape: Sequence[Expr], dtype: str) -> Buffer:
    """A kernel's `[batch, heads, length, D]` argument, with any strides but a dense D."""
    steps = T.dynamic(f"{name}_batch_stride, {name}_head_stride, {name}_token_stride", T.int64)
    return T.StridedTensor(tuple(shape), (*steps, 1), dtype)


def strides(states: Buffer) -> list[Expr]:
    """The strides of batch, head and token, each as a positive multiple of 16 bytes.

    This changes only the stride of an axis of size one. That may be anything, which TMA might
    refuse.
    """
    return [T.max(stride // VECTOR, 1) * VECTOR for stride in states.strides[:3]]


def view(states: Buffer, shape: Sequence[Expr], steps: Sequence[Expr]) -> Buffer:
    return BaseTensorProxy()(tuple(shape), states.dtype, data=states.data, strides=(*steps, 1))


def aligned(states: Buffer) -> Buffer:
    return view(states, states.shape, strides(states))


@T.macro
def split_head(index: Expr, q: Buffer, k: Buffer) -> tuple[Expr, Expr, Expr]:
    """The batch, query head and key head of an index into `batch * H`."""
    batch = materialize(T.truncdiv(index, q.shape[1]))
    head = materialize(index - batch * q.shape[1])
    key_head = materialize(T.truncdiv(head, T.truncdiv(q.shape[1], k.shape[1])))
    return batch, head, key_head
