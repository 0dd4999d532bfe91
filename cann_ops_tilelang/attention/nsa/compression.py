"""`compress` and its registration. A kernel gathers the windows, and their map is a matmul."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import _library
from cann_ops_tilelang._arguments import dense, require_integers, require_tensors, require_types
from cann_ops_tilelang.attention.nsa import contract, positions
from cann_ops_tilelang.attention.nsa.contract import BACKENDS, DEFAULTS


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
    require_types((Tensor, type(None)), weight=weight, position=position)
    require_integers(kernel_size=kernel_size, kernel_stride=kernel_stride)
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
    """An entry for each of `starts`, or zeros for -1. Only those of `locate` give a gradient."""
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


def _fake_unfold(x: Tensor, starts: Tensor, size: int, stride: int) -> Tensor:
    return x.new_empty(starts.shape[0], x.shape[1], size, x.shape[2])


def _unfold(
    backend: Callable[..., Tensor], x: Tensor, starts: Tensor, size: int, stride: int
) -> Tensor:
    if x.numel() == 0 or starts.numel() == 0:
        return _fake_unfold(x, starts, size, stride).zero_()
    return backend(dense(x), starts.contiguous(), size, stride)


def _fake_fold(windows: Tensor, starts: Tensor, tokens: int, stride: int) -> Tensor:
    return windows.new_empty(tokens, windows.shape[1], windows.shape[3])


def _fold(
    backend: Callable[..., Tensor], windows: Tensor, starts: Tensor, tokens: int, stride: int
) -> Tensor:
    if windows.numel() == 0 or tokens == 0:
        return _fake_fold(windows, starts, tokens, stride).zero_()
    return backend(dense(windows), starts.contiguous(), tokens, stride)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, starts, _, ctx.stride = inputs
    ctx.save_for_backward(starts)
    ctx.tokens = x.shape[0]


def _backward(ctx: Any, grad_windows: Tensor) -> tuple[Tensor | None, ...]:
    return _FOLD(grad_windows, *ctx.saved_tensors, ctx.tokens, ctx.stride), None, None, None


_UNFOLD = _library.define(
    "_nsa_unfold", fake=_fake_unfold, run=_unfold, backends=BACKENDS, autocast=[0]
)
_FOLD = _library.define("_nsa_fold", fake=_fake_fold, run=_fold, backends=BACKENDS)
_library.define_backward(_UNFOLD, _save, _backward)
