"""`selected_attention` and its registration."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_integers,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.autograd import define_backward
from cann_ops_tilelang._torch.library import define, define_composite
from cann_ops_tilelang.attention.nsa.contract import refuse_cached_backward, require_option_types
from cann_ops_tilelang.attention.nsa.selected import contract, reference


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    cu_seqlens: Tensor,
    softmax_scale: float | None = None,
    *,
    schedule: str = "auto",
    cu_seqlens_k: Tensor | None = None,
) -> Tensor:
    """Causal attention to the blocks of keys that each query lists (NSA, arXiv 2502.11089).

    Args:
        q: ``[T, Hq, D]`` bfloat16 or float16 queries (float32 too on the CPU), sequences packed
            end to end. D is 64 or 128.
        k: ``[T, Hkv, D]`` keys. Query head ``h`` reads head ``h // G``, and ``G = Hq / Hkv`` is a
            whole number from 1 to 32.
        v: Values, shaped like ``k``.
        block_indices: ``[Hkv, T, n]`` int32 or int64 blocks, counted from the sequence's start, in
            any order. n is from 1 to 64. Negative, future and repeated entries are skipped.
        block_size: Keys in a block: 32, 64 or 128.
        cu_seqlens: ``[sequences + 1]`` int32 offsets of the sequences in ``q``. Each is clamped
            to ``[0, T]``, and raised to the one before it.
        softmax_scale: Positive. The default is ``D ** -0.5``.
        schedule: ``"nsa"`` is query-major and ``"fsa"`` key-block-major. ``"auto"`` chooses from
            the shapes, for the forward and the backward pass apart.
        cu_seqlens_k: With cached keys, the offsets of the sequences in ``k`` and ``v``. The
            queries are then the last positions of their sequences, and there is no backward.

    Returns:
        The shape and dtype of ``q``. A row with no key, or in no sequence, is zero.
    """
    require_tensors(q=q, k=k, v=v, block_indices=block_indices, cu_seqlens=cu_seqlens)
    require_optional_tensors(cu_seqlens_k=cu_seqlens_k)
    (block_size,) = require_integers(block_size=block_size)
    scale = require_option_types(softmax_scale, schedule)
    out, _, _ = _FORWARD(
        q, k, v, block_indices, block_size, cu_seqlens, scale, schedule, cu_seqlens_k
    )
    return out


def _with_log_sum_exp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    cu_seqlens: Tensor,
    softmax_scale: float | None,
    schedule: str,
    cu_seqlens_k: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The public op: the output, and each row's base-2 log-sum-exp."""
    out, statistics, _ = _FORWARD(
        q, k, v, block_indices, block_size, cu_seqlens, softmax_scale, schedule, cu_seqlens_k
    )
    return out, contract.log_sum_exp(statistics, q, softmax_scale)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, block_indices, ctx.block_size, _, ctx.scale, ctx.schedule, cu_seqlens_k = inputs
    out, statistics, sequences = output
    ctx.save_for_backward(q, k, v, block_indices, out, statistics, sequences)
    ctx.set_materialize_grads(False)
    ctx.cached = cu_seqlens_k is not None


def _backward(
    ctx: Any, grad_out: Tensor | None, grad_statistics: Tensor | None, _grad_table: None
) -> tuple[Tensor | None, ...]:
    refuse_cached_backward(ctx.cached)
    if grad_out is None and grad_statistics is None:
        return (None,) * 9
    q, k, v, block_indices, out, statistics, sequences = ctx.saved_tensors
    grad_out = torch.zeros_like(q) if grad_out is None else grad_out
    grad_q, grad_k, grad_v = _BACKWARD(
        grad_out,
        grad_statistics,
        q,
        k,
        v,
        block_indices,
        out,
        statistics,
        sequences,
        ctx.block_size,
        ctx.scale,
        ctx.schedule,
    )
    return grad_q, grad_k, grad_v, *(None,) * 6


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.nsa.selected.cuda import launcher

    return launcher


_FORWARD = define(
    contract.selected_attention, cpu=reference, cuda=_cuda_launcher, private=True, autocast=range(3)
)
_BACKWARD = define(
    contract.selected_attention_backward, cpu=reference, cuda=_cuda_launcher, private=True
)
define_backward(_FORWARD, _save, _backward)
define_composite("selected_attention", _with_log_sum_exp)
