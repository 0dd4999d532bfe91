"""Positions within packed sequences, and their rotary embedding.

In plain PyTorch these would be some seventy small launches a call, more than the rest of the layer.
"""

from typing import Any, NamedTuple

from torch import Tensor

from cann_ops_tilelang._torch.autograd import define_backward
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.nsa.compression import contract, reference
from cann_ops_tilelang.attention.nsa.compression.cuda import import_launcher


class Locations(NamedTuple):
    token_positions: Tensor
    entry_starts: Tensor  # the first token of each compressed row, or -1 if it is unused
    entry_positions: Tensor  # the position of that token


def locate(cu_seqlens: Tensor, tokens: int, size: int, stride: int) -> Locations:
    locations, entries = _LOCATE(cu_seqlens, tokens, size, stride), tokens // stride
    return Locations(*locations.split_with_sizes([tokens, entries, entries]))


def rotate(x: Tensor, positions: Tensor, theta: float | None) -> Tensor:
    """RoPE on `[rows, heads, D]`, pairing dimension `i` with `i + D / 2`."""
    return x if theta is None else _ROTATE(x, positions, theta, False)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, positions, ctx.theta, ctx.backwards = inputs
    ctx.save_for_backward(positions)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (positions,) = ctx.saved_tensors
    return _ROTATE(grad, positions, ctx.theta, not ctx.backwards), None, None, None


_LOCATE = define(contract.nsa_locate, cpu=reference, cuda=import_launcher, private=True)
_ROTATE = define(contract.nsa_rotate, cpu=reference, cuda=import_launcher, private=True)
define_backward(_ROTATE, _save, _backward)
