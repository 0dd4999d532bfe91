"""Runs the indexer's stages on a GPU, a chunk of rows at a time."""

import functools
from types import SimpleNamespace

import torch
from torch import Tensor

from cann_ops_tilelang._arguments import dense
from cann_ops_tilelang._cuda.gpu import Gpu, gpu_of
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import programs
from cann_ops_tilelang.attention.hisa.cuda.plan import Plan, Schedule, make_plan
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
    block_size: int,
    block_topk: int,
    topk_tokens: int,
    schedule: Schedule = _DEFAULT_SCHEDULE,
) -> None:
    gpu, keys = gpu_of(q, "FP8"), k.shape[0]
    settings, dtypes = (block_size, block_topk, topk_tokens), (k_scale.dtype, weights.dtype)
    kernels, widths, plan = _prepare(gpu, q.shape, keys, dtypes, settings, schedule)
    if plan is None:
        out.fill_(-1)
        return

    block, counters, slots, scores, chosen, *pooled, k_copy, scale_copy, q_copy, weights_copy = (
        plan.workspace.allocate(out)
    )
    k = widen(k, k_copy)
    k_scale = widen(k_scale if k_scale.dim() == 1 else k_scale[:, 0], scale_copy)
    as_given = None if widths.q or widths.weights else (dense(q), dense(weights))
    windows = _narrow(window_start, keys), _narrow(window_end, keys), keys
    storage = counters, slots, plan.group_rows, schedule.piece_rows
    half = 1

    if plan.pooled_tiles or plan.scores_tokens:
        kernels.clear(block, plan.workspace.ends[0])
    if plan.pooled_tiles:
        kernels.pool_keys(k, k_scale, *pooled)
    for first_row, rows in plan.chunks:
        chunk = *windows, first_row, rows
        if as_given is None:
            part = slice(first_row, first_row + rows)
            queries = widen(q[part], q_copy), widen(weights[part], weights_copy), 0
        else:
            queries = *as_given, first_row
        if plan.pooled_tiles:
            queue = *storage, (half := 1 - half), plan.pooled_tiles
            kernels.route_blocks(*chunk, chosen, *queue)
            kernels.score_blocks(*queries, *pooled, scores, gpu.sms, *queue)
            kernels.choose_blocks(*chunk, scores, chosen)
        if plan.scores_tokens:
            queue = *storage, (half := 1 - half), plan.blocks
            kernels.route_tokens(*chunk, chosen, *queue)
            kernels.score_tokens(*queries, k, k_scale, scores, gpu.sms, *queue)
        kernels.select_tokens(*chunk, chosen, scores, out)


@functools.lru_cache(maxsize=64)
def _prepare(
    gpu: Gpu,
    q_shape: torch.Size,
    keys: int,
    dtypes: tuple[torch.dtype, torch.dtype],
    values: tuple[int, int, int],
    schedule: Schedule,
) -> tuple[SimpleNamespace, Widths, Plan | None]:
    """All that shapes decide. A call with no rows or no keys has no plan."""
    (rows, heads, dim), settings = q_shape, Settings(*values)
    widths = Widths.of(heads, dim, *dtypes)
    kernels = gpu.load(programs.indexer, widths.heads, widths.dim, settings)
    plan = make_plan(rows, keys, widths, settings, schedule) if rows and keys else None
    return kernels, widths, plan


def _narrow(bounds: Tensor, keys: int) -> Tensor:
    return dense(bounds if bounds.dtype == torch.int32 else bounds.clamp(0, keys).int())
