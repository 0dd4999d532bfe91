"""`selected_attention` and its registration."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import _library
from cann_ops_tilelang._arguments import dense, require_integers, require_tensors
from cann_ops_tilelang.attention.nsa import contract
from cann_ops_tilelang.attention.nsa.contract import BACKENDS, Bounds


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
        cu_seqlens: ``[sequences + 1]`` int32 offsets of the sequences in ``q``.
        softmax_scale: Positive. The default is ``D ** -0.5``.
        schedule: ``"nsa"`` is query-major and ``"fsa"`` key-block-major. ``"auto"`` chooses from
            the shapes, for the forward and the backward pass apart.
        cu_seqlens_k: With cached keys, the offsets of the sequences in ``k`` and ``v``. The
            queries are then the last positions of their sequences, and there is no backward.

    Returns:
        The shape and dtype of ``q``. A row with no key, or in no sequence, is zero.
    """
    require_tensors(q=q, k=k, v=v, block_indices=block_indices, cu_seqlens=cu_seqlens)
    require_integers(block_size=block_size)
    contract.check_option_types(softmax_scale, schedule, cu_seqlens_k)
    arguments = block_indices, block_size, cu_seqlens, softmax_scale, schedule, cu_seqlens_k
    return _FORWARD(q, k, v, *arguments)[0]


def _fake(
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
    """The output, and each row's base-2 log-sum-exp."""
    contract.check_attention(q, k, v, cu_seqlens, cu_seqlens_k, softmax_scale, schedule)
    contract.check_blocks(q, k, block_indices, block_size)
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _run(backend: Callable[..., Any], *arguments: Any) -> tuple[Tensor, Tensor]:
    q, k, v, block_indices, block_size, cu_seqlens, scale, schedule, cu_seqlens_k = arguments
    contract.check_attention(q, k, v, cu_seqlens, cu_seqlens_k, scale, schedule)
    contract.check_blocks(q, k, block_indices, block_size)
    if q.shape[0] == 0 or k.shape[0] == 0:
        return q.new_zeros(q.shape), q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
    tensors = dense(q), dense(k), dense(v), _narrow(block_indices)
    bounds = Bounds.of(cu_seqlens, cu_seqlens_k)
    return backend(*tensors, bounds, block_size, contract.scale_of(q, scale), schedule)


def _narrow(block_indices: Tensor) -> Tensor:
    if block_indices.dtype == torch.int64:
        block_indices = block_indices.clamp(-1, contract.MAX_TOKENS).int()
    return block_indices.contiguous()


def _fake_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    out: Tensor,
    lse: Tensor,
    block_size: int,
    softmax_scale: float | None,
    schedule: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _run_backward(backend: Callable[..., Any], *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad_out, q, k, v, block_indices, cu_seqlens, out, lse, block_size, scale, schedule = arguments
    if q.shape[0] == 0:
        return _fake_backward(*arguments)
    tensors = *map(dense, (grad_out, q, k, v)), _narrow(block_indices), cu_seqlens.contiguous()
    return backend(
        *tensors, dense(out), dense(lse), block_size, contract.scale_of(q, scale), schedule
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, block_indices, block_size, cu_seqlens, scale, schedule, cu_seqlens_k = inputs
    ctx.save_for_backward(q, k, v, block_indices, cu_seqlens, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options, ctx.cached = (block_size, scale, schedule), cu_seqlens_k is not None


def _backward(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    contract.refuse_cached_backward(ctx.cached)
    if grad_out is None:
        return (None,) * 9
    return *_BACKWARD(grad_out, *ctx.saved_tensors, *ctx.options), *(None,) * 6


_FORWARD = _library.define(
    "selected_attention", fake=_fake, run=_run, backends=BACKENDS, autocast=range(3)
)
_BACKWARD = _library.define(
    "_selected_attention_backward", fake=_fake_backward, run=_run_backward, backends=BACKENDS
)
_library.define_backward(_FORWARD, _save, _backward)
