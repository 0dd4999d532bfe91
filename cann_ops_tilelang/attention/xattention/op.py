"""The estimate in one call, attention under its mask, and the two joined."""

import torch
from torch import Tensor

from cann_ops_tilelang._arguments import (
    require_device,
    require_dtype,
    require_factor,
    require_integers,
    require_one_of,
    require_shape,
    require_tensors,
)
from cann_ops_tilelang.attention.xattention import contract
from cann_ops_tilelang.attention.xattention.contract import Threshold
from cann_ops_tilelang.attention.xattention.registration import define


def xattn_estimate(
    query_states: Tensor,
    key_states: Tensor,
    block_size: int = 128,
    stride: int = 8,
    norm: float = 1,
    threshold: Threshold = 0.9,
    chunk_size: int = contract.CHUNK_SIZE,
    *,
    causal: bool = True,
    keep_sink: bool = False,
    keep_recent: bool = False,
) -> tuple[Tensor, Tensor]:
    """Estimate each block's share of attention, and keep blocks until they cover a threshold.

    With S the stride, strided row i and column j score ``sum_s q[iS + S-1-s] . k[jS + s]``. Each
    row's softmax of ``score / (sqrt(D) * S * norm)`` is summed over blocks. A causal row of blocks
    keeps block 0 and its diagonal; the heaviest others join while the mass taken is below
    ``threshold`` times the row's total (XAttention, arXiv 2503.16428).

    Args:
        query_states: ``[batch, H, Lq, D]`` bfloat16 or float16, or float32 on the CPU. D is 64 or
            128. The queries are the last positions, and ``Lk - Lq`` a multiple of ``block_size``.
        key_states: ``[batch, Hkv, Lk, D]`` of the same dtype. H is a multiple of Hkv.
        block_size: Tokens in a block: 64 or 128.
        stride: Tokens in a strided row: 4, 8 or 16.
        norm: The softmax's temperature.
        threshold: A share from 0 to 1, or a list or tensor of one for each head.
        chunk_size: The most queries in progress at once. It never changes the result.
        causal: If false, every block competes, and Lq and Lk need not be related.
        keep_sink: Also keep column 0.
        keep_recent: Also keep the diagonal.

    Returns:
        The float32 block sums and the boolean mask, neither differentiable. Both are
        ``[batch, H, ceil(Lq / block_size), ceil(Lk / block_size)]``.
    """
    require_tensors(query_states=query_states, key_states=key_states)
    require_integers(block_size=block_size, stride=stride, chunk_size=chunk_size)
    contract.require_flags(causal=causal, keep_sink=keep_sink, keep_recent=keep_recent)
    return _ESTIMATE(
        query_states.detach(),
        key_states.detach(),
        block_size,
        stride,
        contract.as_float("norm", norm),
        *contract.split_threshold(threshold, query_states.device),
        chunk_size,
        causal,
        keep_sink,
        keep_recent,
    )


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    block_size: int = 128,
    *,
    causal: bool = True,
    softmax_scale: float | None = None,
) -> Tensor:
    """Attend to the blocks that a mask keeps, and read no others. Forward only.

    Args:
        q: ``[batch, H, Lq, D]`` bfloat16 or float16, or float32 on the CPU. D is 64 or 128.
        k: ``[batch, Hkv, Lk, D]`` of the same dtype. H is a multiple of Hkv.
        v: Like ``k``.
        mask: ``[batch, H, ceil(Lq / block_size), ceil(Lk / block_size)]`` bool.
        block_size: Tokens in a block: 64 or 128.
        causal: Query i also sees no key after ``Lk - Lq + i``.
        softmax_scale: A positive factor for the scores. The default is ``1 / sqrt(D)``.

    Returns:
        A contiguous tensor of ``q``'s shape and dtype. A row that sees no key is zero.
    """
    require_tensors(q=q, k=k, v=v, mask=mask)
    require_integers(block_size=block_size)
    contract.require_flags(causal=causal)
    return _ATTEND(q, k, v, mask, block_size, causal, _as_scale(softmax_scale))


def xattention_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_size: int = 128,
    stride: int = 8,
    threshold: Threshold = 0.9,
    causal: bool = True,
    softmax_scale: float | None = None,
) -> Tensor:
    """`block_sparse_attention` under the mask of `xattn_estimate`, whose arguments these are.

    The estimate follows ``softmax_scale``, so that it weighs blocks as the attention will.
    """
    require_tensors(q=q, k=k, v=v)
    require_integers(block_size=block_size, stride=stride)
    contract.require_flags(causal=causal)
    thresholds = contract.split_threshold(threshold, q.device)
    return _PREFILL(q, k, v, block_size, stride, *thresholds, causal, _as_scale(softmax_scale))


def _as_scale(scale: float | None) -> float | None:
    return None if scale is None else contract.as_float("softmax_scale", scale, "a number or None")


def _allocate_estimate(
    query_states: Tensor,
    key_states: Tensor,
    block_size: int,
    stride: int,
    norm: float,
    threshold: float,
    head_thresholds: Tensor | None,
    chunk_size: int,
    causal: bool,
    keep_sink: bool,
    keep_recent: bool,
) -> tuple[Tensor, Tensor]:
    q, k = query_states, key_states
    contract.check_states("query_states", q, "key_states", k)
    require_one_of("block_size", block_size, contract.BLOCK_SIZES)
    require_one_of("stride", stride, contract.STRIDES)
    require_factor("norm", norm)
    contract.check_threshold("query_states", q, threshold, head_thresholds)
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be positive, got {int(chunk_size)}")
    if causal or keep_recent:
        why = "causal=True" if causal else "keep_recent=True"
        contract.require_last_positions("query_states", q, k, why, block_size)
    shape = contract.mask_shape(q, k, block_size)
    return q.new_empty(shape, dtype=torch.float32), q.new_empty(shape, dtype=torch.bool)


def _allocate_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    block_size: int,
    causal: bool,
    softmax_scale: float | None,
) -> Tensor:
    _check_attention(q, k, v, block_size, softmax_scale)
    require_device("q", q, mask=mask)
    require_dtype("mask", mask, torch.bool)
    axes = "[batch, H, ceil(Lq / block_size), ceil(Lk / block_size)]"
    require_shape("mask", mask, axes, *contract.mask_shape(q, k, block_size))
    if causal:
        contract.require_last_positions("q", q, k, "causal=True")
    return q.new_empty(q.shape)


def _allocate_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_size: int,
    stride: int,
    threshold: float,
    head_thresholds: Tensor | None,
    causal: bool,
    softmax_scale: float | None,
) -> Tensor:
    _check_attention(q, k, v, block_size, softmax_scale)
    require_one_of("stride", stride, contract.STRIDES)
    contract.check_threshold("q", q, threshold, head_thresholds)
    if causal:
        contract.require_last_positions("q", q, k, "causal=True", block_size)
    return q.new_empty(q.shape)


def _check_attention(
    q: Tensor, k: Tensor, v: Tensor, block_size: int, softmax_scale: float | None
) -> None:
    contract.check_states("q", q, "k", k)
    require_device("q", q, v=v)
    require_dtype("v", v, q.dtype)
    require_shape("v", v, "[batch, Hkv, Lk, D]", *k.shape)
    require_one_of("block_size", block_size, contract.BLOCK_SIZES)
    require_factor("softmax_scale", softmax_scale)


_ESTIMATE = define("xattn_estimate", _allocate_estimate, autocast=(0, 1))
_ATTEND = define("block_sparse_attention", _allocate_attention, autocast=(0, 1, 2))
_PREFILL = define("xattention_prefill", _allocate_prefill, autocast=(0, 1, 2))
