"""Runs XAttention's ops on a GPU. Each function fills the outputs that it is given first."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from cann_ops_tilelang import _cuda
from cann_ops_tilelang._arguments import dense
from cann_ops_tilelang._cuda.softmax import LOG2_E
from cann_ops_tilelang._cuda.tiles import VECTOR
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.xattention import contract, prefill
from cann_ops_tilelang.attention.xattention.cuda.attention import attention_program
from cann_ops_tilelang.attention.xattention.cuda.block_masses import block_masses_program
from cann_ops_tilelang.attention.xattention.cuda.block_sums import block_sums_program
from cann_ops_tilelang.attention.xattention.cuda.choose_blocks import choose_program
from cann_ops_tilelang.attention.xattention.cuda.normalise import normalise_program
from cann_ops_tilelang.attention.xattention.cuda.plan import TILE_COLUMNS, Grid, make_plan
from cann_ops_tilelang.attention.xattention.cuda.row_stats import (
    merge_stats_program,
    partial_stats_program,
)
from cann_ops_tilelang.attention.xattention.cuda.scores import scores_program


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
) -> None:
    batch, heads, q_length, dim = q.shape
    rows, columns = ceil_div(q_length, stride), ceil_div(k.shape[2], stride)
    size, offset = block_size // stride, k.shape[2] - q_length
    scale = contract.logit_scale(dim, stride, norm)
    q, k, head_sums = _addressable(q), _addressable(k), sums.flatten(0, 1)
    plan = make_plan(batch * heads, rows, columns, size, chunk_size // stride)
    masses, stats = sums.new_empty(*plan, TILE_COLUMNS // size), sums.new_empty(*plan, 2)

    arch, sms = _gpu(q.device)
    weigh = _kernel(arch, block_masses_program, _dtype(q), dim, stride, size, arch)
    add_up = _kernel(arch, block_sums_program, size)
    with torch.cuda.device(q.device):
        for some_heads, some_rows in plan.chunks(batch * heads, rows):
            diagonal = offset // stride + some_rows.start if causal else columns
            grid = Grid.over(some_heads, some_rows, columns, diagonal)
            weigh(q, k, masses, stats, scale, min(sms, grid.tiles), *grid)
            extent = some_heads.start, len(some_heads), some_rows.start, len(some_rows)
            add_up(masses, stats, head_sums, *extent, diagonal)

    thresholds = contract.head_thresholds(sums, threshold, head_thresholds)
    _choose(mask, sums, offset // block_size, thresholds, None, causal, keep_sink, keep_recent)


def flat_group_gemm_fuse_reshape(
    scores: Tensor, q: Tensor, k: Tensor, stride: int, chunk_start: int, causal: bool
) -> None:
    batch, heads, rows, columns = scores.shape
    diagonal = contract.diagonal(chunk_start, causal, rows, columns)
    grid = Grid.over(range(batch * heads), range(rows), columns, diagonal)
    arch, sms = _gpu(q.device)
    kernel = _kernel(arch, scores_program, _dtype(q), q.shape[3], stride, arch)
    if grid.head_tiles < grid.row_tiles * ceil_div(columns, TILE_COLUMNS):
        scores.zero_()  # for the tiles that the kernel skips
    if grid.tiles > 0:
        with torch.cuda.device(q.device):
            states = _addressable(q), _addressable(k)
            kernel(*states, scores.flatten(0, 1), min(sms, grid.tiles), *grid)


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
    rows, columns = scores.shape[2:]
    if columns == 0:
        maxima.fill_(-math.inf)
        totals.zero_()
        return
    diagonal = contract.diagonal(chunk_start - kv_offset, causal, rows, columns)
    tensors = _fp32(scores).flatten(0, 2), maxima.flatten(), totals.flatten()
    _launch(partial_stats_program, (), *tensors, scale, rows, diagonal)


def merge_softmax_stats(
    maxima: Tensor, totals: Tensor, m_chunks: list[Tensor], l_chunks: list[Tensor]
) -> None:
    stacks = (_fp32(torch.stack(chunks)).flatten(1) for chunks in (m_chunks, l_chunks))
    _launch(merge_stats_program, (), *stacks, maxima.flatten(), totals.flatten())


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
    rows, columns = scores.shape[2:]
    diagonal = contract.diagonal(chunk_start - kv_offset, causal, rows, columns)
    real_rows = min(max(real_q_len - chunk_start, 0), rows)
    tensors = (_fp32(tensor).flatten(0, 1) for tensor in (scores, maxima, totals, sums))
    _launch(normalise_program, (block_rows,), *tensors, scale, real_rows, diagonal)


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
    count, causal = contract.choice(sums.shape[3], num_to_choose, decoding, mode, causal)
    thresholds = contract.head_thresholds(sums, threshold, head_thresholds)
    _choose(mask, _fp32(sums), current_index if causal else 0, thresholds, count, causal)


def block_sparse_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    block_size: int,
    causal: bool,
    softmax_scale: float | None,
) -> None:
    (q_length, dim), k_length = q.shape[2:], k.shape[2]
    if k_length == 0:
        out.zero_()
        return
    arch, _ = _gpu(q.device)
    _launch(
        attention_program,
        (_dtype(q), dim, block_size, arch),
        *map(_addressable, (q, k, v)),
        dense(mask).view(torch.uint8).flatten(0, 2),
        out,
        (softmax_scale or dim**-0.5) * LOG2_E,
        k_length - q_length if causal else k_length,
    )


xattention_prefill = functools.partial(prefill.run, xattn_estimate, block_sparse_attention)


def programs(
    dtype: str, dim: int, block_size: int, stride: int, arch: str
) -> dict[str, _cuda.Program]:
    """Every kernel that these settings may launch, whatever the lengths and head counts."""
    size = block_size // stride
    return {
        "block_masses": block_masses_program(dtype, dim, stride, size, arch),
        "block_sums": block_sums_program(size),
        "choose_blocks": choose_program(),
        "scores": scores_program(dtype, dim, stride, arch),
        "partial_stats": partial_stats_program(),
        "merge_stats": merge_stats_program(),
        "normalise": normalise_program(size),
        "attention": attention_program(dtype, dim, block_size, arch),
    }


def _choose(
    mask: Tensor,
    sums: Tensor,
    first_diagonal: int,
    thresholds: Tensor,
    count: int | None,
    causal: bool,
    keep_sink: bool = False,
    keep_recent: bool = False,
) -> None:
    tensors = sums.flatten(0, 2), thresholds, mask.view(torch.uint8).flatten(0, 2)
    flags = map(int, (causal, keep_sink, keep_recent))
    count = -1 if count is None else count
    _launch(choose_program, (), *tensors, sums.shape[2], count, first_diagonal, *flags)


def _launch(
    program: Callable[..., _cuda.Program],
    settings: tuple[object, ...],
    first: Tensor,
    *others: object,
) -> None:
    with torch.cuda.device(first.device):
        _kernel(_gpu(first.device)[0], program, *settings)(first, *others)


@functools.cache
def _kernel(arch: str, program: Callable[..., _cuda.Program], *settings: object) -> _cuda.Kernel:
    return _cuda.build({"kernel": program(*settings)}, arch)["kernel"]


@functools.cache
def _gpu(device: torch.device) -> tuple[str, int]:
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    return _cuda.bf16_architecture(device), sms


def _dtype(states: Tensor) -> str:
    return str(states.dtype).removeprefix("torch.")


def _fp32(tensor: Tensor) -> Tensor:
    return dense(tensor.float())


def _addressable(states: Tensor) -> Tensor:
    """The tensor itself if its tokens start at multiples of 16 bytes, as those of slices do."""
    *outer, last = states.stride()
    aligned = all(
        size == 1 or (stride > 0 and stride % VECTOR == 0)
        for size, stride in zip(states.shape[:3], outer, strict=True)
    )
    if aligned and last == 1 and states.data_ptr() % 16 == 0:
        return states
    return states.clone(memory_format=torch.contiguous_format)
