"""The estimate in three stages, for keys that arrive chunk by chunk.

First score each chunk and take its rows' statistics, then merge those, then normalise each chunk's
scores and sum them over blocks. Offsets count strided rows, except `current_index`, which counts
blocks. Results are float32, and not differentiable.
"""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_number,
    require_rank,
    require_tensors,
    require_types,
)
from cann_ops_tilelang._torch.autograd import refuse_backward
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.xattention import contract, reference
from cann_ops_tilelang.attention.xattention.contract import Threshold
from cann_ops_tilelang.attention.xattention.ops import cuda_launcher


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
    stride, chunk_start, _ = require_integers(
        stride=stride, chunk_start=chunk_start, chunk_end=chunk_end
    )
    (is_causal,) = require_flags(is_causal=is_causal)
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
    reshaped_block_size, _, chunk_start, kv_offset = require_integers(
        reshaped_block_size=reshaped_block_size,
        segment_size=segment_size,
        chunk_start=chunk_start,
        kv_offset=kv_offset,
    )
    (is_causal,) = require_flags(is_causal=is_causal)
    scores, scale = attn_weights_slice.detach(), require_number("scale", scale)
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
    reshaped_block_size, _, chunk_start, real_q_len, kv_offset = require_integers(
        reshaped_block_size=reshaped_block_size,
        segment_size=segment_size,
        chunk_start=chunk_start,
        real_q_len=real_q_len,
        kv_offset=kv_offset,
    )
    (is_causal,) = require_flags(is_causal=is_causal)
    return _NORMALISE(
        attn_weights_slice.detach(),
        m_global.detach(),
        l_global.detach(),
        reshaped_block_size,
        chunk_start,
        real_q_len,
        require_number("scale", scale),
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
    (current_index,) = require_integers(current_index=current_index)
    decoding, causal = require_flags(decoding=decoding, causal=causal)
    require_types(str, mode=mode)
    if num_to_choose is not None:
        (num_to_choose,) = require_integers(num_to_choose=num_to_choose)
    elif threshold is None:
        raise TypeError("threshold may be None only if num_to_choose is given")
    threshold, head_thresholds = contract.split_threshold(
        0 if threshold is None else threshold, input_tensor.device
    )
    return _CHOOSE(
        input_tensor.detach(),
        current_index,
        threshold,
        head_thresholds,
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


_SCORES = define(
    contract.flat_group_gemm_fuse_reshape, cpu=reference, cuda=cuda_launcher, autocast=(0, 1)
)
_STATS = define(contract.softmax_compute_partial_stats, cpu=reference, cuda=cuda_launcher)
_MERGE = define(contract.merge_softmax_stats, cpu=reference, cuda=cuda_launcher)
_NORMALISE = define(contract.softmax_normalize_and_block_sum, cpu=reference, cuda=cuda_launcher)
_CHOOSE = define(contract.find_blocks_chunked, cpu=reference, cuda=cuda_launcher)
refuse_backward(_SCORES, _STATS, _MERGE, _NORMALISE, _CHOOSE)
