"""`compress_kv` and its registration."""

import functools
from types import ModuleType
from typing import Any

from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.autograd import define_backward
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.compressor import contract, reference


def compress_kv(
    values: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    ratio: int,
    *,
    bias: Tensor | None = None,
    overlap: bool = False,
) -> tuple[Tensor, Tensor]:
    """Pool every ``ratio`` tokens of each sequence into one entry (DeepSeek-V4's compressor).

    For each column by itself, an entry is the sum over its group's tokens ``s`` of
    ``softmax(gates[s] + bias[s % ratio]) * values[s]``. An incomplete group gives no entry.

    Args:
        values: ``[T, W]`` bfloat16, float16 or float32.
        gates: ``[T, W]`` logits, in any of those.
        cu_seqlens: ``[sequences + 1]`` int32 offsets of the sequences. Each is clamped to
            ``[0, T]`` and raised to the one before it.
        ratio: The tokens in a group, from 2 to 128.
        bias: ``[ratio, W]`` logits for each place in a group, in any of those dtypes.
        overlap: An entry has ``W / 2`` columns, and its softmax covers the first half of the
            previous group's columns, if the sequence has one, and the second half of its own.

    Returns:
        ``entries``, with ``T // ratio`` rows in the dtype of ``values``: those of all sequences end
        to end, and then zeros. And ``cu_entries``, their ``[sequences + 1]`` int32 offsets.
    """
    require_tensors(values=values, gates=gates, cu_seqlens=cu_seqlens)
    require_optional_tensors(bias=bias)
    (ratio,), (overlap,) = require_integers(ratio=ratio), require_flags(overlap=overlap)
    return _FORWARD(values, gates, cu_seqlens, ratio, bias, overlap)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    values, gates, cu_seqlens, ctx.ratio, bias, ctx.overlap = inputs
    ctx.save_for_backward(values, gates, cu_seqlens, bias)


def _backward(ctx: Any, grad_entries: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    values, gates, cu_seqlens, bias = ctx.saved_tensors
    grad_values, grad_gates, grad_bias = _BACKWARD(
        grad_entries, values, gates, cu_seqlens, ctx.ratio, bias, ctx.overlap
    )
    return grad_values, grad_gates, None, None, None if bias is None else grad_bias, None


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.compressor.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.compressor.ascend import launcher

    return launcher


_define = functools.partial(define, cpu=reference, cuda=_cuda_launcher, ascend=_ascend_launcher)
_FORWARD = _define(contract.compress_kv)
_BACKWARD = _define(contract.compress_kv_backward, private=True)
define_backward(_FORWARD, _save, _backward)
