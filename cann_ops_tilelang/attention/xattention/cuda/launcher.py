"""Launches XAttention's CUDA kernels. Each function takes its outputs, then its arguments."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._sizes import ceil_div, chunks
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned, untracked_views
from cann_ops_tilelang.attention.xattention import definitions
from cann_ops_tilelang.attention.xattention.cuda import programs
from cann_ops_tilelang.attention.xattention.cuda.plan import (
    TILE_COLUMNS,
    AttentionForm,
    Grid,
    make_plan,
)
from cann_ops_tilelang.attention.xattention.prefill import make_prefill


def xattn_estimate(
    sums: Tensor,
    mask: Tensor,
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
    softcap: float | None,
) -> None:
    q, k = query_states, key_states
    batch, heads, q_length, dim = q.shape
    rows, columns = ceil_div(q_length, stride), ceil_div(k.shape[2], stride)
    block_rows, offset = block_size // stride, k.shape[2] - q_length
    gpu = gpu_of(q)
    capped = softcap is not None
    kernels = gpu.load(programs.estimate, dtype_name(q), dim, stride, block_rows, capped)
    if not sums.numel():
        return

    scale, cap_scale = _scales(definitions.logit_scale(dim, stride, norm), softcap)
    q, k, head_sums = as_aligned(q, strided=True), as_aligned(k, strided=True), sums.flatten(0, 1)
    plan = make_plan(batch * heads, rows, columns, block_rows, chunk_size // stride)
    scratch = plan.workspace.allocate(sums)
    for first_row, chunk_rows in chunks(rows, plan.rows):
        diagonal = offset // stride + first_row if causal else columns
        for first_head, chunk_heads in chunks(batch * heads, plan.heads):
            grid = Grid.over(chunk_heads, chunk_rows, columns, diagonal, first_head, first_row)
            kernels.block_masses(
                q=q,
                k=k,
                masses=scratch.masses,
                stats=scratch.stats,
                scale=scale,
                cap_scale=cap_scale,
                ctas=min(gpu.sms, grid.tiles),
                first_head=grid.first_head,
                first_row=grid.first_row,
                row_tiles=grid.row_tiles,
                diagonal=grid.diagonal,
                head_tiles=grid.head_tiles,
                all_tiles=grid.tiles,
            )
            kernels.block_sums(
                masses=scratch.masses,
                stats=scratch.stats,
                sums=head_sums,
                first_head=first_head,
                heads=chunk_heads,
                first_row=first_row,
                rows=chunk_rows,
                diagonal=diagonal,
            )

    thresholds = definitions.head_thresholds(sums, threshold, head_thresholds)
    first = definitions.diagonal_blocks(offset, block_size)
    _choose(kernels, mask, sums, first, thresholds, None, causal, keep_sink, keep_recent)


def flat_group_gemm_fuse_reshape(
    scores: Tensor,
    query_states: Tensor,
    key_states: Tensor,
    stride: int,
    chunk_start: int,
    is_causal: bool,
) -> None:
    q, k = query_states, key_states
    gpu = gpu_of(q)
    kernels = gpu.load(programs.scores, dtype_name(q), q.shape[3], stride)
    batch, heads, rows, columns = scores.shape
    diagonal = definitions.diagonal(chunk_start, is_causal, rows, columns)
    grid = Grid.over(batch * heads, rows, columns, diagonal)
    if grid.head_tiles < grid.row_tiles * ceil_div(columns, TILE_COLUMNS):
        scores.zero_()  # for the tiles that the kernel skips
    if grid.tiles > 0:
        kernels.scores(
            q=as_aligned(q, strided=True),
            k=as_aligned(k, strided=True),
            out=scores.flatten(0, 1),
            ctas=min(gpu.sms, grid.tiles),
            first_head=grid.first_head,
            first_row=grid.first_row,
            row_tiles=grid.row_tiles,
            diagonal=grid.diagonal,
            head_tiles=grid.head_tiles,
            all_tiles=grid.tiles,
        )


def softmax_compute_partial_stats(
    maxima: Tensor,
    totals: Tensor,
    attn_weights_slice: Tensor,
    _reshaped_block_size: int,
    scale: float,
    chunk_start: int,
    kv_offset: int,
    is_causal: bool,
) -> None:
    scores = attn_weights_slice
    kernels = gpu_of(scores).load(programs.statistics)
    rows, columns = scores.shape[2:]
    if not scores.numel():
        maxima.fill_(-math.inf)
        totals.zero_()
        return
    kernels.partial_stats(
        scores=_fp32(scores).flatten(0, 2),
        maxima=maxima.flatten(),
        totals=totals.flatten(),
        scale=scale,
        head_rows=rows,
        diagonal=definitions.diagonal(chunk_start - kv_offset, is_causal, rows, columns),
    )


def merge_softmax_stats(
    maxima: Tensor, totals: Tensor, m_chunks: list[Tensor], l_chunks: list[Tensor]
) -> None:
    kernels = gpu_of(maxima).load(programs.statistics)
    if not maxima.numel():
        return
    kernels.merge_stats(
        chunk_maxima=_fp32(torch.stack(m_chunks)).flatten(1),
        chunk_totals=_fp32(torch.stack(l_chunks)).flatten(1),
        maxima=maxima.flatten(),
        totals=totals.flatten(),
    )


def softmax_normalize_and_block_sum(
    sums: Tensor,
    attn_weights_slice: Tensor,
    m_global: Tensor,
    l_global: Tensor,
    reshaped_block_size: int,
    chunk_start: int,
    real_q_len: int,
    scale: float,
    kv_offset: int,
    is_causal: bool,
) -> None:
    scores = attn_weights_slice
    kernels = gpu_of(scores).load(programs.normalising, reshaped_block_size)
    if not sums.numel():
        return
    rows, columns = scores.shape[2:]
    kernels.normalise(
        scores=_fp32(scores).flatten(0, 1),
        maxima=_fp32(m_global).flatten(0, 1),
        totals=_fp32(l_global).flatten(0, 1),
        sums=sums.flatten(0, 1),
        scale=scale,
        real_rows=min(max(real_q_len - chunk_start, 0), rows),
        diagonal=definitions.diagonal(chunk_start - kv_offset, is_causal, rows, columns),
    )


def find_blocks_chunked(
    mask: Tensor,
    input_tensor: Tensor,
    current_index: int,
    threshold: float,
    head_thresholds: Tensor | None,
    num_to_choose: int | None,
    decoding: bool,
    mode: str,
    causal: bool,
) -> None:
    sums = input_tensor
    kernels = gpu_of(sums).load(programs.choice)
    if not mask.numel():
        return
    count, causal = definitions.choice(sums.shape[3], num_to_choose, decoding, mode, causal)
    thresholds = definitions.head_thresholds(sums, threshold, head_thresholds)
    first = range(current_index, current_index + 1) if causal else range(1)
    _choose(kernels, mask, _fp32(sums), first, thresholds, count, causal)


def block_sparse_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    block_size: int,
    causal: bool,
    softmax_scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> None:
    (q_length, dim), k_length = q.shape[2:], k.shape[2]
    form = AttentionForm(dtype_name(q), dim, v.shape[3], block_size, softcap is not None)
    kernels = gpu_of(q).load(programs.attention, form)
    if not mask.numel():
        out.zero_()
        return
    with untracked_views():
        mask_rows = as_aligned(mask).view(torch.uint8).flatten(0, 2)
    sinks_or_any = q.new_empty(1, dtype=torch.float32) if sinks is None else _fp32(sinks)
    scale, cap_scale = _scales((softmax_scale or dim**-0.5) * LOG2_E, softcap)
    kernels.attention(
        q=as_aligned(q, strided=True),
        k=as_aligned(k, strided=True),
        v=as_aligned(v, strided=True),
        mask=mask_rows,
        out=out,
        sinks=sinks_or_any,
        has_sinks=int(sinks is not None),
        scale=scale,
        cap_scale=cap_scale,
        first_diagonal=k_length - q_length if causal else k_length,
    )


xattention_prefill = make_prefill(xattn_estimate, block_sparse_attention)


def _choose(
    kernels: Kernels,
    mask: Tensor,
    sums: Tensor,
    first_diagonals: range,
    thresholds: Tensor,
    count: int | None,
    causal: bool,
    keep_sink: bool = False,
    keep_recent: bool = False,
) -> None:
    with untracked_views():
        sum_rows, mask_rows = sums.flatten(0, 2), mask.view(torch.uint8).flatten(0, 2)
    kernels.choose_blocks(
        sums=sum_rows,
        thresholds=thresholds,
        mask=mask_rows,
        head_rows=sums.shape[2],
        count=-1 if count is None else count,
        first_diagonal=first_diagonals.start,
        diagonal_blocks=len(first_diagonals),
        causal=int(causal),
        keep_sink=int(keep_sink),
        keep_recent=int(keep_recent),
    )


def _scales(scale: float, softcap: float | None) -> tuple[float, float]:
    """A kernel's `scale` and `cap_scale`.

    Its base-2 logit is `scale * score`, or under a softcap `scale * tanh(cap_scale * score)`.
    """
    return (scale, 0.0) if softcap is None else (softcap * LOG2_E, scale / (softcap * LOG2_E))


def _fp32(tensor: Tensor) -> Tensor:
    return as_aligned(tensor.float())
