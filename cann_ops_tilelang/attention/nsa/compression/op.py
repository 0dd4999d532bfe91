"""`compress` and its registration. A kernel gathers the windows, and their map is a matmul."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_integers,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.autograd import define_backward
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.nsa.compression import contract, positions, reference
from cann_ops_tilelang.attention.nsa.compression.cuda import import_launcher
from cann_ops_tilelang.attention.nsa.contract import DEFAULTS


def compress(
    x: Tensor,
    cu_seqlens: Tensor,
    weight: Tensor | None = None,
    position: Tensor | None = None,
    *,
    kernel_size: int = DEFAULTS.kernel_size,
    kernel_stride: int = DEFAULTS.kernel_stride,
) -> Tensor:
    """Compress keys or values: an entry for every ``kernel_stride`` tokens (NSA).

    Args:
        x: ``[T, Hkv, D]`` bfloat16 or float16 (float32 too on the CPU). D is 64 or 128.
        cu_seqlens: ``[sequences + 1]`` int32 offsets of the sequences in ``x``.
        weight: ``[Hkv, kernel_size * D, D]`` linear map of an entry's tokens. Without it, an entry
            is their mean.
        position: ``[Hkv, kernel_size, D]``, added to the tokens first.
        kernel_size: A multiple of ``kernel_stride``, up to 128.
        kernel_stride: A power of two from 4 to 128.

    Returns:
        ``[T // kernel_stride, Hkv, D]``. Sequence ``b`` starts at row
        ``cu_seqlens[b] // kernel_stride``, and the rows that no entry uses are zero.
    """
    require_tensors(x=x, cu_seqlens=cu_seqlens)
    require_optional_tensors(weight=weight, position=position)
    kernel_size, kernel_stride = require_integers(
        kernel_size=kernel_size, kernel_stride=kernel_stride
    )
    contract.check_compression(x, cu_seqlens, weight, position, kernel_size, kernel_stride)
    starts = positions.locate(cu_seqlens, x.shape[0], kernel_size, kernel_stride).entry_starts
    return compress_windows(x, starts, weight, position, kernel_size, kernel_stride)


def compress_windows(
    x: Tensor,
    starts: Tensor,
    weight: Tensor | None,
    position: Tensor | None,
    size: int,
    stride: int,
) -> Tensor:
    """An entry for each of `starts`, or zeros for a start of -1.

    The gradient is right only for the starts that `positions.locate` gives.
    """
    entries = _map(_UNFOLD(x, starts, size, stride), weight)
    if position is not None:
        # The map is linear, so the position term goes through it once, and not with each window.
        shift = _map(position[None].to(entries.dtype), weight)
        entries = torch.where(starts[:, None, None] >= 0, entries + shift, 0)
    return entries.contiguous()


def _map(windows: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return windows.mean(2)
    return (windows.flatten(2).transpose(0, 1) @ weight).transpose(0, 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, starts, _, ctx.stride = inputs
    ctx.save_for_backward(starts)
    ctx.tokens = x.shape[0]


def _backward(ctx: Any, grad_windows: Tensor) -> tuple[Tensor | None, ...]:
    (starts,) = ctx.saved_tensors
    return _FOLD(grad_windows, starts, ctx.tokens, ctx.stride), None, None, None


_UNFOLD = define(
    contract.nsa_unfold, cpu=reference, cuda=import_launcher, private=True, autocast=[0]
)
_FOLD = define(contract.nsa_fold, cpu=reference, cuda=import_launcher, private=True)
define_backward(_UNFOLD, _save, _backward)
