"""What XAttention's ops accept on every back end, and the shapes of their results."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    attention_dtypes,
    require_device,
    require_dtype,
    require_factor,
    require_number,
    require_one_of,
    require_range,
    require_rank,
    require_shape,
)
from cann_ops_tilelang.attention.xattention.definitions import mask_shape

HEAD_DIMS = tuple(range(32, 257, 32))
BLOCK_SIZES = (64, 128)
STRIDES = (4, 8, 16)
# The numbers of strided rows that a block may have: its size divided by the stride.
BLOCK_ROWS = (4, 8, 16, 32)
MODES = ("prefill", "decode", "both")
CHUNK_SIZE = 16_384
MAX_LENGTH = 2**24
# Kernels count the rows of all heads in 32 bits.
MAX_ROWS = 2**30
MAX_TOKENS = MAX_ROWS * min(STRIDES)

Threshold = float | Sequence[float] | Tensor


def xattn_estimate(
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
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    q, k = query_states, key_states
    check_states("query_states", q, "key_states", k)
    require_one_of("block_size", block_size, BLOCK_SIZES)
    require_one_of("stride", stride, STRIDES)
    require_factor("norm", norm)
    _check_softcap(softcap)
    check_threshold("query_states", q, threshold, head_thresholds)
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be positive, got {int(chunk_size)}")
    if causal or keep_recent:
        why = "causal=True" if causal else "keep_recent=True"
        require_last_positions("query_states", q, k, why)
    shape = mask_shape(q, k, block_size)
    return q.new_empty(shape, dtype=torch.float32), q.new_empty(shape, dtype=torch.bool)


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    block_size: int,
    causal: bool,
    softmax_scale: float | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    _check_attention(q, k, v, block_size, softmax_scale, softcap, sinks)
    require_device("q", q, mask=mask)
    require_dtype("mask", mask, torch.bool)
    axes = "[batch, H, ceil(Lq / block_size), ceil(Lk / block_size)]"
    require_shape("mask", mask, axes, *mask_shape(q, k, block_size))
    if causal:
        require_last_positions("q", q, k, "causal=True")
    return q.new_empty(*q.shape[:3], v.shape[3])


def xattention_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_size: int,
    stride: int,
    threshold: float,
    head_thresholds: Tensor | None,
    causal: bool,
    softmax_scale: float | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    _check_attention(q, k, v, block_size, softmax_scale, softcap, sinks)
    require_one_of("stride", stride, STRIDES)
    check_threshold("q", q, threshold, head_thresholds)
    if causal:
        require_last_positions("q", q, k, "causal=True")
    return q.new_empty(*q.shape[:3], v.shape[3])


def _check_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_size: int,
    softmax_scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> None:
    check_states("q", q, "k", k)
    require_device("q", q, v=v, sinks=sinks)
    require_dtype("v", v, q.dtype)
    require_rank("v", v, "batch", "Hkv", "Lk", "Dv")
    require_shape("v", v, "[batch, Hkv, Lk, Dv]", *k.shape[:3], v.shape[3])
    require_one_of("Dv, the last size of v,", v.shape[3], HEAD_DIMS)
    require_range("Dv, the last size of v,", v.shape[3], min(HEAD_DIMS), q.shape[3], " (D)")
    require_one_of("block_size", block_size, BLOCK_SIZES)
    require_factor("softmax_scale", softmax_scale)
    _check_softcap(softcap)
    if sinks is not None:
        require_dtype("sinks", sinks, *FLOAT_DTYPES)
        require_shape("sinks", sinks, "[H]", q.shape[1])


def _check_softcap(softcap: float | None) -> None:
    """These bounds keep any allowed scale, divided by it, inside FP32."""
    if softcap is not None and not 1e-3 <= softcap <= 1e5:
        raise ValueError(f"softcap must be None, or from 0.001 to 100000, got {softcap}")


def flat_group_gemm_fuse_reshape(
    query_states: Tensor, key_states: Tensor, stride: int, chunk_start: int, is_causal: bool
) -> Tensor:
    q, k = query_states, key_states
    check_states("query_states", q, "key_states", k)
    require_one_of("stride", stride, STRIDES)
    shape = *q.shape[:2], ceil_div(q.shape[2], stride), ceil_div(k.shape[2], stride)
    return q.new_empty(shape, dtype=torch.float32)


def softmax_compute_partial_stats(
    attn_weights_slice: Tensor,
    reshaped_block_size: int,
    scale: float,
    chunk_start: int,
    kv_offset: int,
    is_causal: bool,
) -> tuple[Tensor, Tensor]:
    _check_scores(attn_weights_slice, reshaped_block_size, scale)
    return _pair(attn_weights_slice, attn_weights_slice.shape[:3])


def merge_softmax_stats(m_chunks: list[Tensor], l_chunks: list[Tensor]) -> tuple[Tensor, Tensor]:
    if len(m_chunks) != len(l_chunks):
        raise ValueError(
            f"l_chunks must be as long as m_chunks ({len(m_chunks)}), got {len(l_chunks)}"
        )
    first = m_chunks[0]
    require_rank("m_chunks[0]", first, "batch", "H", "rows")
    require_range("batch * H * rows, in m_chunks[0],", first.numel(), 0, MAX_ROWS)
    for name, chunks in (("m_chunks", m_chunks), ("l_chunks", l_chunks)):
        named = {f"{name}[{index}]": chunk for index, chunk in enumerate(chunks)}
        _check_statistics("m_chunks[0]", first, first.shape, **named)
    return _pair(first, first.shape)


def softmax_normalize_and_block_sum(
    attn_weights_slice: Tensor,
    m_global: Tensor,
    l_global: Tensor,
    reshaped_block_size: int,
    chunk_start: int,
    real_q_len: int,
    scale: float,
    kv_offset: int,
    is_causal: bool,
) -> Tensor:
    scores, size = attn_weights_slice, reshaped_block_size
    _check_scores(scores, size, scale)
    _check_statistics(
        "attn_weights_slice", scores, scores.shape[:3], m_global=m_global, l_global=l_global
    )
    shape = *scores.shape[:2], ceil_div(scores.shape[2], size), ceil_div(scores.shape[3], size)
    return scores.new_empty(shape, dtype=torch.float32)


def find_blocks_chunked(
    input_tensor: Tensor,
    current_index: int,
    threshold: float,
    head_thresholds: Tensor | None,
    num_to_choose: int | None,
    decoding: bool,
    mode: str,
    causal: bool,
) -> Tensor:
    _check_matrix("input_tensor", input_tensor)
    if causal:
        require_range("current_index", current_index, 0, MAX_LENGTH)
    check_threshold("input_tensor", input_tensor, threshold, head_thresholds)
    if num_to_choose is not None:
        require_range("num_to_choose", num_to_choose, 0, MAX_LENGTH)
    require_one_of("mode", mode, MODES)
    return input_tensor.new_empty(input_tensor.shape, dtype=torch.bool)


def _check_scores(scores: Tensor, block_rows: int, scale: float) -> None:
    _check_matrix("attn_weights_slice", scores)
    require_one_of("reshaped_block_size", block_rows, BLOCK_ROWS)
    require_factor("scale", scale)


def _pair(like: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape, dtype=torch.float32), like.new_empty(shape, dtype=torch.float32)


def split_threshold(threshold: Threshold, device: torch.device) -> tuple[float, Tensor | None]:
    """An op's `threshold` and `head_thresholds`. If the tensor is given, the number is unused."""
    if isinstance(threshold, np.ndarray):
        threshold = threshold.tolist()
    if isinstance(threshold, (list, tuple)):
        shares = [require_number("each threshold", share) for share in threshold]
        for share in shares:
            _require_share(share)
        threshold = torch.tensor(shares, dtype=torch.float64, device="cpu")
    if isinstance(threshold, Tensor):
        return 0.0, threshold.detach().to(device, non_blocking=threshold.is_cpu)
    return require_number(
        "threshold", threshold, "a number, or a list or tensor of one a head"
    ), None


def check_threshold(name: str, like: Tensor, threshold: float, per_head: Tensor | None) -> None:
    _require_share(threshold)
    if per_head is not None:
        require_dtype("threshold", per_head, torch.float64, torch.float32, *HALF_DTYPES)
        require_device(name, like, threshold=per_head)
        if per_head.dim() > 1 or per_head.numel() != 1:
            require_shape("threshold", per_head, "[], [1] or [H]", like.shape[1])


def check_states(q_name: str, q: Tensor, k_name: str, k: Tensor) -> None:
    require_device(q_name, q, **{k_name: k})
    require_dtype(q_name, q, *attention_dtypes(q))
    require_dtype(k_name, k, q.dtype)
    require_rank(q_name, q, "batch", "H", "Lq", "D")
    require_rank(k_name, k, "batch", "Hkv", "Lk", "D")
    batch, heads, q_length, dim = q.shape
    _, key_heads, k_length, _ = k.shape
    require_one_of(f"D, the last size of {q_name},", dim, HEAD_DIMS)
    require_shape(k_name, k, "[batch, Hkv, Lk, D]", batch, key_heads, k_length, dim)
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(
            f"H, the second size of {q_name}, must be a multiple of Hkv, that of {k_name}, "
            f"got {int(heads)} and {int(key_heads)}"
        )
    require_range(f"Lq, the third size of {q_name},", q_length, 0, MAX_LENGTH)
    require_range(f"Lk, the third size of {k_name},", k_length, 0, MAX_LENGTH)
    require_range("batch * H * Lq", batch * heads * q_length, 0, MAX_TOKENS)


def require_last_positions(q_name: str, q: Tensor, k: Tensor, why: str) -> None:
    """Wherever a diagonal matters, the queries are the last positions of the keys."""
    q_length, k_length = q.shape[2], k.shape[2]
    require_range(f"Lq, the third size of {q_name},", q_length, 0, k_length, f" (Lk, with {why})")


def _check_matrix(name: str, matrix: Tensor) -> None:
    """Check scores or block sums. 16-bit ones are accepted, and widened to FP32."""
    require_dtype(name, matrix, torch.float32, *HALF_DTYPES)
    require_rank(name, matrix, "batch", "H", "rows", "columns")
    batch, heads, rows, columns = matrix.shape
    require_range(f"batch * H * rows, in {name},", batch * heads * rows, 0, MAX_ROWS)
    require_range(f"the columns of {name}", columns, 0, MAX_LENGTH)


def _check_statistics(like_name: str, like: Tensor, shape: Sequence[int], **given: Tensor) -> None:
    require_device(like_name, like, **given)
    for name, tensor in given.items():
        require_dtype(name, tensor, torch.float32, *HALF_DTYPES)
        require_shape(name, tensor, "[batch, H, rows]", *shape)


def _require_share(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0 to 1, got {threshold}")
