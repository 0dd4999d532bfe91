"""Runs the indexer's stages on a GPU, a chunk of rows at a time."""

import functools
import itertools

import torch
from torch import Tensor

from cann_ops_tilelang import _cuda
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.choose_blocks import choose_program
from cann_ops_tilelang.attention.hisa.cuda.plan import POOLED_TILE, Schedule, make_plan
from cann_ops_tilelang.attention.hisa.cuda.pool import pool_program
from cann_ops_tilelang.attention.hisa.cuda.route import route_program
from cann_ops_tilelang.attention.hisa.cuda.score import score_program
from cann_ops_tilelang.attention.hisa.cuda.select_tokens import select_program

_DEFAULT_SCHEDULE = Schedule()


def hisa_indexer(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    window_start: Tensor,
    window_end: Tensor,
    settings: Settings,
    schedule: Schedule = _DEFAULT_SCHEDULE,
) -> Tensor:
    all_rows, heads, dim = q.shape
    keys, device = k.shape[0], q.device
    kernels, sms = _kernels_and_sms(device, heads, dim, settings)
    plan = make_plan(all_rows, keys, settings, schedule)
    windows = _narrow(window_start, keys), _narrow(window_end, keys), keys

    out = torch.empty(all_rows, settings.topk_tokens, dtype=torch.int32, device=device)
    scores = torch.empty(plan.chunk_rows, plan.width, dtype=torch.float32, device=device)
    chosen = torch.empty(plan.chunk_rows, settings.block_topk, dtype=torch.int32, device=device)
    counters = torch.zeros(2, plan.groups, plan.counters, dtype=torch.int32, device=device)
    slots = torch.empty(plan.groups, plan.slots, dtype=torch.int32, device=device)
    storage = counters, slots, plan.group_rows, schedule.piece_rows
    halves = itertools.cycle((0, 1))

    with torch.cuda.device(device):
        if plan.pooled_tiles:
            whole_blocks = keys // settings.block_size
            pooled = k.new_empty(whole_blocks, dim), k_scale.new_empty(whole_blocks)
            kernels["pool_keys"](k, k_scale, *pooled)

        for first_row in range(0, all_rows, plan.chunk_rows):
            chunk = *windows, first_row, min(plan.chunk_rows, all_rows - first_row)
            if plan.pooled_tiles:
                queue = *storage, next(halves), plan.pooled_tiles
                kernels["route_blocks"](*chunk, chosen, *queue)
                kernels["score_blocks"](q, weights, first_row, *pooled, scores, sms, *queue)
                kernels["choose_blocks"](*chunk, scores, chosen)
            if plan.scores_tokens:
                queue = *storage, next(halves), plan.blocks
                kernels["route_tokens"](*chunk, chosen, *queue)
                kernels["score_tokens"](q, weights, first_row, k, k_scale, scores, sms, *queue)
            kernels["select_tokens"](*chunk, chosen, scores, out)
    return out


def programs(heads: int, dim: int, settings: Settings, arch: str) -> dict[str, _cuda.Program]:
    """Every kernel that a call may launch, whatever its lengths."""
    return {
        "pool_keys": pool_program(dim, settings.block_size, arch),
        "route_blocks": route_program(settings, arch, coarse=True),
        "score_blocks": score_program(heads, dim, POOLED_TILE, arch, "hisa_score_blocks"),
        "choose_blocks": choose_program(settings),
        "route_tokens": route_program(settings, arch, coarse=False),
        "score_tokens": score_program(heads, dim, settings.block_size, arch, "hisa_score_tokens"),
        "select_tokens": select_program(settings),
    }


@functools.cache
def _kernels_and_sms(
    device: torch.device, heads: int, dim: int, settings: Settings
) -> tuple[dict[str, _cuda.Kernel], int]:
    arch = _cuda.fp8_architecture(device)
    kernels = _cuda.build(programs(heads, dim, settings, arch), arch)
    return kernels, torch.cuda.get_device_properties(device).multi_processor_count


def _narrow(bounds: Tensor, keys: int) -> Tensor:
    return bounds if bounds.dtype == torch.int32 else bounds.clamp(0, keys).int()
