"""The estimate in three stages, for keys that arrive chunk by chunk.

First score each chunk and take its rows' statistics, then merge those, then normalise each chunk's
scores and sum them over blocks. Offsets count strided rows, except `current_index`, which counts
blocks. Results are float32, and not differentiable.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang._arguments import (
    require_factor,
    require_integers,
    require_one_of,
    require_range,
    require_rank,
    require_tensors,
)
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.xattention import contract
from cann_ops_tilelang.attention.xattention.contract import Threshold
from cann_ops_tilelang.attention.xattention.registration import define


def flat_group_gemm_fuse_reshape(
    query_states: Tensor,
    key_states: Tensor,
    stride: int,
    chunk_start: int,
    chunk_end: int,
    is_causal: bool = True,
) -> Tensor:
    """The unscaled strided scores, ``A[i, j] = sum_s q[iS + S-1-s] . k[jS + s]``.

    Args:
        query_states: ``[batch, H, Lq, D]``, as for `xattn_estimate`.
        key_states: ``[batch, Hkv, Lk, D]``.
        stride: S: 4, 8 or 16. A ragged last strided row is filled with zeros.
        chunk_start: The first row's position.
        chunk_end: A tiling hint, which these kernels do not need.
        is_causal: Entries with ``chunk_start + i < j`` are zero, and cost no multiplications.

    Returns:
        ``[batch, H, ceil(Lq / S), ceil(Lk / S)]``.
    """
    require_tensors(query_states=query_states, key_states=key_states)
    require_integers(stride=stride, chunk_start=chunk_start, chunk_end=chunk_end)
    contract.require_flags(is_causal=is_causal)
    return _SCORES(query_states.detach(), key_states.detach(), stride, chunk_start, is_causal)


def softmax_compute_partial_stats(
    attn_weights_slice: Tensor,
    reshaped_block_size: int,
    segment_size: int,
    scale: float,
    chunk_start: int = 0,
    kv_offset: int = 0,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each row's ``m = max x`` and ``l = sum 2^(x - m)`` over a chunk, where ``x = scale * A``.

    Args:
        attn_weights_slice: A, ``[batch, H, rows, columns]``.
        reshaped_block_size: ``block_size / S``: 4, 8, 16 or 32.
        segment_size: A tiling hint, which these kernels do not need.
        scale: ``log2(e) / (sqrt(D) * S * norm)``.
        chunk_start: The first row's position.
        kv_offset: The first column's position.
        is_causal: Leave out entries with ``chunk_start + i < kv_offset + j``.

    Returns:
        m and l, each ``[batch, H, rows]``. A row that sees nothing gets ``-inf`` and 0.
    """
    require_tensors(attn_weights_slice=attn_weights_slice)
    require_integers(
        reshaped_block_size=reshaped_block_size,
        segment_size=segment_size,
        chunk_start=chunk_start,
        kv_offset=kv_offset,
    )
    contract.require_flags(is_causal=is_causal)
    scores, scale = attn_weights_slice.detach(), contract.as_float("scale", scale)
    return _STATS(scores, reshaped_block_size, scale, chunk_start, kv_offset, is_causal)


def merge_softmax_stats(
    m_chunks: Sequence[Tensor] | Tensor, l_chunks: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """Whole rows' ``M = max m`` and ``Z = sum l * 2^(m - M)``, from the statistics of their chunks.

    Each argument is a list of ``[batch, H, rows]`` tensors, or their stack. A merged pair can be
    merged again.
    """
    return _MERGE(_tensor_list("m_chunks", m_chunks), _tensor_list("l_chunks", l_chunks))


def softmax_normalize_and_block_sum(
    attn_weights_slice: Tensor,
    m_global: Tensor,
    l_global: Tensor,
    reshaped_block_size: int,
    segment_size: int,
    chunk_start: int,
    real_q_len: int,
    scale: float,
    kv_offset: int = 0,
    is_causal: bool = False,
) -> Tensor:
    """A chunk's ``2^(scale * A - M) / Z``, summed over tiles of r x r.

    The other arguments are those of `softmax_compute_partial_stats`.

    Args:
        m_global: M, ``[batch, H, rows]``.
        l_global: Z, likewise.
        reshaped_block_size: r.
        real_q_len: Rows with ``chunk_start + i >= real_q_len`` are padding, and count as zero.

    Returns:
        ``[batch, H, ceil(rows / r), ceil(columns / r)]``.
    """
    require_tensors(attn_weights_slice=attn_weights_slice, m_global=m_global, l_global=l_global)
    require_integers(
        reshaped_block_size=reshaped_block_size,
        segment_size=segment_size,
        chunk_start=chunk_start,
        real_q_len=real_q_len,
        kv_offset=kv_offset,
    )
    contract.require_flags(is_causal=is_causal)
    return _NORMALISE(
        attn_weights_slice.detach(),
        m_global.detach(),
        l_global.detach(),
        reshaped_block_size,
        chunk_start,
        real_q_len,
        contract.as_float("scale", scale),
        kv_offset,
        is_causal,
    )


def find_blocks_chunked(
    input_tensor: Tensor,
    current_index: int,
    threshold: Threshold | None,
    num_to_choose: int | None = None,
    decoding: bool = False,
    mode: str = "both",
    causal: bool = True,
) -> Tensor:
    """The mask of the heaviest blocks that cover ``threshold`` times each row's total.

    Blocks join in descending order, ties to the lower block, while the mass taken is below that.

    Args:
        input_tensor: ``[batch, H, rows, blocks]`` block sums.
        current_index: The first row's diagonal block.
        threshold: A share from 0 to 1, or a list or tensor of one for each head.
        num_to_choose: Keep this many blocks instead, the forced ones among them.
        decoding: With ``mode="prefill"``, true keeps everything. With ``mode="decode"``, false
            keeps every visible block.
        mode: The phases that are sparse: ``"prefill"``, ``"decode"`` or ``"both"``.
        causal: Row i keeps block 0 and block ``current_index + i``, and nothing after that one.
    """
    require_tensors(input_tensor=input_tensor)
    require_integers(current_index=current_index)
    contract.require_flags(decoding=decoding, causal=causal)
    if not isinstance(mode, str):
        raise TypeError(f"mode must be a str, got {type(mode).__name__}")
    if num_to_choose is not None:
        require_integers(num_to_choose=num_to_choose)
    elif threshold is None:
        raise TypeError("threshold may be None only if num_to_choose is given")
    return _CHOOSE(
        input_tensor.detach(),
        current_index,
        *contract.split_threshold(0 if threshold is None else threshold, input_tensor.device),
        num_to_choose,
        decoding,
        mode,
        causal,
    )


def _tensor_list(name: str, chunks: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if not isinstance(chunks, (list, tuple, Tensor)):
        raise TypeError(f"{name} must be a list of tensors, got {type(chunks).__name__}")
    if isinstance(chunks, Tensor):
        require_rank(name, chunks, "chunks", "batch", "H", "rows")
    if len(chunks) == 0:
        raise ValueError(f"{name} must hold at least one chunk, got none")
    require_tensors(**{f"{name}[{index}]": chunk for index, chunk in enumerate(chunks)})
    return [chunk.detach() for chunk in chunks]


def _allocate_scores(
    query_states: Tensor, key_states: Tensor, stride: int, chunk_start: int, is_causal: bool
) -> Tensor:
    q, k = query_states, key_states
    contract.check_states("query_states", q, "key_states", k)
    require_one_of("stride", stride, contract.STRIDES)
    shape = *q.shape[:2], ceil_div(q.shape[2], stride), ceil_div(k.shape[2], stride)
    return q.new_empty(shape, dtype=torch.float32)


def _allocate_stats(
    attn_weights_slice: Tensor,
    reshaped_block_size: int,
    scale: float,
    chunk_start: int,
    kv_offset: int,
    is_causal: bool,
) -> tuple[Tensor, Tensor]:
    _check_scores(attn_weights_slice, reshaped_block_size, scale)
    return _pair(attn_weights_slice, attn_weights_slice.shape[:3])


def _allocate_merged(m_chunks: list[Tensor], l_chunks: list[Tensor]) -> tuple[Tensor, Tensor]:
    if len(m_chunks) != len(l_chunks):
        raise ValueError(
            f"l_chunks must be as long as m_chunks ({len(m_chunks)}), got {len(l_chunks)}"
        )
    first = m_chunks[0]
    require_rank("m_chunks[0]", first, "batch", "H", "rows")
    require_range("batch * H * rows, in m_chunks[0],", first.numel(), 0, contract.MAX_ROWS)
    for name, chunks in (("m_chunks", m_chunks), ("l_chunks", l_chunks)):
        named = {f"{name}[{index}]": chunk for index, chunk in enumerate(chunks)}
        contract.check_statistics("m_chunks[0]", first, first.shape, **named)
    return _pair(first, first.shape)


def _allocate_sums(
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
    contract.check_statistics(
        "attn_weights_slice", scores, scores.shape[:3], m_global=m_global, l_global=l_global
    )
    shape = *scores.shape[:2], ceil_div(scores.shape[2], size), ceil_div(scores.shape[3], size)
    return scores.new_empty(shape, dtype=torch.float32)


def _allocate_mask(
    input_tensor: Tensor,
    current_index: int,
    threshold: float,
    head_thresholds: Tensor | None,
    num_to_choose: int | None,
    decoding: bool,
    mode: str,
    causal: bool,
) -> Tensor:
    contract.check_matrix("input_tensor", input_tensor)
    if causal:
        require_range("current_index", current_index, 0, contract.MAX_LENGTH)
    contract.check_threshold("input_tensor", input_tensor, threshold, head_thresholds)
    if num_to_choose is not None:
        require_range("num_to_choose", num_to_choose, 0, contract.MAX_LENGTH)
    if mode not in contract.MODES:
        raise ValueError(f"mode must be 'prefill', 'decode' or 'both', got {mode!r}")
    return input_tensor.new_empty(input_tensor.shape, dtype=torch.bool)


def _check_scores(scores: Tensor, block_rows: int, scale: float) -> None:
    contract.check_matrix("attn_weights_slice", scores)
    require_one_of("reshaped_block_size", block_rows, contract.BLOCK_ROWS)
    require_factor("scale", scale)


def _pair(like: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape, dtype=torch.float32), like.new_empty(shape, dtype=torch.float32)


_SCORES = define("flat_group_gemm_fuse_reshape", _allocate_scores, autocast=(0, 1))
_STATS = define("softmax_compute_partial_stats", _allocate_stats)
_MERGE = define("merge_softmax_stats", _allocate_merged)
_NORMALISE = define("softmax_normalize_and_block_sum", _allocate_sums)
_CHOOSE = define("find_blocks_chunked", _allocate_mask)
