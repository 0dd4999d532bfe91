"""Runs XAttention's ops on a GPU. Each function fills the outputs that it is given first."""

import functools
import math
from types import SimpleNamespace

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._sizes import ceil_div, chunks
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.xattention import definitions, prefill
from cann_ops_tilelang.attention.xattention.cuda import programs
from cann_ops_tilelang.attention.xattention.cuda.plan import (
    TILE_COLUMNS,
    AttentionForm,
    Grid,
    make_plan,
)


def xattn_estimate(
    sums: Tensor,
    mask: Tensor,
    q: Tensor,
    k: Tensor,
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
    batch, heads, q_length, dim = q.shape
    rows, columns = ceil_div(q_length, stride), ceil_div(k.shape[2], stride)
    size, offset = block_size // stride, k.shape[2] - q_length
    gpu = gpu_of(q)
    kernels = gpu.load(programs.estimate, dtype_name(q), dim, stride, size, softcap is not None)
    if not sums.numel():
        return

    scales = _scales(definitions.logit_scale(dim, stride, norm), softcap)
    q, k, head_sums = as_aligned(q, strided=True), as_aligned(k, strided=True), sums.flatten(0, 1)
    plan = make_plan(batch * heads, rows, columns, size, chunk_size // stride)
    by_tile = plan.workspace.allocate(sums)
    for some_rows in chunks(rows, plan.rows):
        diagonal = offset // stride + some_rows[0] if causal else columns
        for some_heads in chunks(batch * heads, plan.heads):
            grid = Grid.over(some_heads, some_rows, columns, diagonal)
            kernels.block_masses(q, k, *by_tile, *scales, min(gpu.sms, grid.tiles), *grid)
            kernels.block_sums(*by_tile, head_sums, *some_heads, *some_rows, diagonal)

    thresholds = definitions.head_thresholds(sums, threshold, head_thresholds)
    first = definitions.diagonal_blocks(offset, block_size)
    _choose(kernels, mask, sums, first, thresholds, None, causal, keep_sink, keep_recent)


def flat_group_gemm_fuse_reshape(
    scores: Tensor, q: Tensor, k: Tensor, stride: int, chunk_start: int, causal: bool
) -> None:
    gpu = gpu_of(q)
    kernels = gpu.load(programs.scores, dtype_name(q), q.shape[3], stride)
    batch, heads, rows, columns = scores.shape
    diagonal = definitions.diagonal(chunk_start, causal, rows, columns)
    grid = Grid.over((0, batch * heads), (0, rows), columns, diagonal)
    if grid.head_tiles < grid.row_tiles * ceil_div(columns, TILE_COLUMNS):
        scores.zero_()  # for the tiles that the kernel skips
    if grid.tiles > 0:
        states = as_aligned(q, strided=True), as_aligned(k, strided=True)
        kernels.scores(*states, scores.flatten(0, 1), min(gpu.sms, grid.tiles), *grid)


def softmax_compute_partial_stats(
    maxima: Tensor,
    totals: Tensor,
    scores: Tensor,
    block_rows: int,
    scale: float,
    chunk_start: int,
    kv_offset: int,
    causal: bool,
) -> None:
    kernels = gpu_of(scores).load(programs.statistics)
    rows, columns = scores.shape[2:]
    if not scores.numel():
        maxima.fill_(-math.inf)
        totals.zero_()
        return
    diagonal = definitions.diagonal(chunk_start - kv_offset, causal, rows, columns)
    tensors = _fp32(scores).flatten(0, 2), maxima.flatten(), totals.flatten()
    kernels.partial_stats(*tensors, scale, rows, diagonal)


def merge_softmax_stats(
    maxima: Tensor, totals: Tensor, m_chunks: list[Tensor], l_chunks: list[Tensor]
) -> None:
    kernels = gpu_of(maxima).load(programs.statistics)
    if not maxima.numel():
        return
    stacks = (_fp32(torch.stack(each)).flatten(1) for each in (m_chunks, l_chunks))
    kernels.merge_stats(*stacks, maxima.flatten(), totals.flatten())


def softmax_normalize_and_block_sum(
    sums: Tensor,
    scores: Tensor,
    maxima: Tensor,
    totals: Tensor,
    block_rows: int,
    chunk_start: int,
    real_q_len: int,
    scale: float,
    kv_offset: int,
    causal: bool,
) -> None:
    kernels = gpu_of(scores).load(programs.normalising, block_rows)
    if not sums.numel():
        return
    rows, columns = scores.shape[2:]
    diagonal = definitions.diagonal(chunk_start - kv_offset, causal, rows, columns)
    real_rows = min(max(real_q_len - chunk_start, 0), rows)
    tensors = (_fp32(tensor).flatten(0, 1) for tensor in (scores, maxima, totals, sums))
    kernels.normalise(*tensors, scale, real_rows, diagonal)


def find_blocks_chunked(
    mask: Tensor,
    sums: Tensor,
    current_index: int,
    threshold: float,
    head_thresholds: Tensor | None,
    num_to_choose: int | None,
    decoding: bool,
    mode: str,
    causal: bool,
) -> None:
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
    states = (as_aligned(each, strided=True) for each in (q, k, v))
    mask_rows = as_aligned(mask).view(torch.uint8).flatten(0, 2)
    sinks_or_any = q.new_empty(1, dtype=torch.float32) if sinks is None else _fp32(sinks)
    softmax = sinks_or_any, int(sinks is not None)
    scales = _scales((softmax_scale or dim**-0.5) * LOG2_E, softcap)
    offset = k_length - q_length if causal else k_length
    kernels.attention(*states, mask_rows, out, *softmax, *scales, offset)


xattention_prefill = functools.partial(prefill.run, xattn_estimate, block_sparse_attention)


def _choose(
    kernels: SimpleNamespace,
    mask: Tensor,
    sums: Tensor,
    first_diagonals: range,
    thresholds: Tensor,
    count: int | None,
    causal: bool,
    keep_sink: bool = False,
    keep_recent: bool = False,
) -> None:
    tensors = sums.flatten(0, 2), thresholds, mask.view(torch.uint8).flatten(0, 2)
    flags = map(int, (causal, keep_sink, keep_recent))
    count = -1 if count is None else count
    diagonals = first_diagonals.start, len(first_diagonals)
    kernels.choose_blocks(*tensors, sums.shape[2], count, *diagonals, *flags)


def _scales(scale: float, softcap: float | None) -> tuple[float, float]:
    """A base-2 logit is `first * score`, or under a softcap `first * tanh(second * score)`."""
    return (scale, 0.0) if softcap is None else (softcap * LOG2_E, scale / (softcap * LOG2_E))


def _fp32(tensor: Tensor) -> Tensor:
    return as_aligned(tensor.float())
