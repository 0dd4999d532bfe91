"""The indexer on a GPU, for keys in one buffer."""

import functools

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import Gpu, gpu_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import programs
from cann_ops_tilelang.attention.hisa.cuda.plan import Schedule, Sizes, make_plan
from cann_ops_tilelang.attention.hisa.cuda.shapes import TILE
from cann_ops_tilelang.attention.hisa.cuda.stages import Stages
from cann_ops_tilelang.attention.hisa.widening import Widths, widen

_DEFAULT_SCHEDULE = Schedule()


def hisa_indexer(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    window_start: Tensor,
    window_end: Tensor,
    sequence_offsets: Tensor | None,
    block_size: int,
    block_topk: int | None,
    topk_tokens: int,
    schedule: Schedule = _DEFAULT_SCHEDULE,
) -> None:
    gpu, keys = gpu_of(q, "FP8"), k.shape[0]
    settings, dtypes = (block_size, block_topk, topk_tokens), (k_scale.dtype, weights.dtype)
    offsets = 0 if sequence_offsets is None else sequence_offsets.shape[0]
    stages = _prepare(gpu, q.shape, keys, offsets, dtypes, settings, schedule)
    if stages is None:
        out.fill_(-1)
        return

    scratch = stages.allocate(out)
    k = widen(k, scratch.k_copy)
    k_scale = widen(k_scale if k_scale.dim() == 1 else k_scale[:, 0], scratch.scale_copy)
    start, end = _narrow(window_start, keys), _narrow(window_end, keys)
    # Any tensor of the right type stands for one that the kernels don't read.
    windows = start, end, start if sequence_offsets is None else as_aligned(sequence_offsets)
    means = scratch.pooled, scratch.pooled_scale
    stages.run(out, q, weights, windows, (k, k_scale), means, scratch.table, scratch)


@functools.lru_cache(maxsize=64)
def _prepare(
    gpu: Gpu,
    q_shape: torch.Size,
    keys: int,
    offsets: int,
    dtypes: tuple[torch.dtype, torch.dtype],
    values: tuple[int, int | None, int],
    schedule: Schedule,
) -> Stages | None:
    """Loads the kernels, even for a call with no rows or no keys, which has no stages."""
    (rows, heads, dim), settings = q_shape, Settings(*values)
    if settings.block_topk is None:
        settings = settings._replace(block_size=TILE)
    widths = Widths.of(heads, dim, *dtypes)
    kernels = gpu.load(programs.indexer, widths.heads, widths.dim, settings, None, False)
    if not rows or not keys:
        return None
    sizes = Sizes(rows, keys, offsets, paged=False)
    plan = make_plan(sizes, widths, settings, schedule, gpu.arch, gpu.sms)
    return Stages(kernels, gpu.sms, sizes, widths, schedule, plan)


def _narrow(bounds: Tensor, keys: int) -> Tensor:
    return as_aligned(bounds if bounds.dtype == torch.int32 else bounds.clamp(0, keys).int())
