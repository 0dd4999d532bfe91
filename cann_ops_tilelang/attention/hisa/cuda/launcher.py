"""The indexer on a GPU, for keys in one buffer."""

import functools

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import Gpu, gpu_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import programs
from cann_ops_tilelang.attention.hisa.cuda.plan import Schedule, Sizes
from cann_ops_tilelang.attention.hisa.cuda.planners import make_plan
from cann_ops_tilelang.attention.hisa.cuda.shapes import TILE
from cann_ops_tilelang.attention.hisa.cuda.stages import Call, Stages
from cann_ops_tilelang.attention.hisa.widening import Widths, widen

_DEFAULT_SCHEDULE = Schedule()


def hisa_indexer(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    sequence_offsets: Tensor | None,
    k_block_size: int,
    block_topk: int | None,
    topk_tokens: int,
    candidate_topk: int | None,
    schedule: Schedule = _DEFAULT_SCHEDULE,
) -> None:
    gpu, keys = gpu_of(q), k.shape[0]
    offsets = 0 if sequence_offsets is None else sequence_offsets.shape[0]
    stages = _prepare(
        gpu,
        q.shape,
        keys,
        offsets,
        k_scale.dtype,
        weights.dtype,
        k_block_size,
        block_topk,
        topk_tokens,
        candidate_topk,
        schedule,
    )
    if stages is None:
        out.fill_(-1)
        return

    scratch = stages.plan.workspace.allocate(out)
    k = widen(k, scratch.k_copy)
    k_scale = widen(k_scale if k_scale.dim() == 1 else k_scale[:, 0], scratch.scale_copy)
    start, end = _as_int32(cu_seqlen_ks, keys), _as_int32(cu_seqlen_ke, keys)
    call = Call(
        out=out,
        q=q,
        weights=weights,
        window_start=start,
        window_end=end,
        offsets=start if sequence_offsets is None else as_aligned(sequence_offsets),
        boundaries=start if sequence_offsets is None else scratch.boundaries,
        k=k,
        k_scale=k_scale,
        means=scratch.means,
        mean_scales=scratch.mean_scales,
        block_table=None,
        scratch=scratch,
    )
    stages.run(call)


@functools.lru_cache(maxsize=64)
def _prepare(
    gpu: Gpu,
    q_shape: torch.Size,
    keys: int,
    offsets: int,
    scale_dtype: torch.dtype,
    weights_dtype: torch.dtype,
    block_size: int,
    block_topk: int | None,
    topk_tokens: int,
    candidate_topk: int | None,
    schedule: Schedule,
) -> Stages | None:
    """Loads the kernels, even for a call with no rows or no keys, which has no stages."""
    rows, heads, dim = q_shape
    if block_topk is None:
        block_size = TILE  # it then changes no result, so all sizes get the same kernels
    settings = Settings(block_size, block_topk, topk_tokens, candidate_topk)
    widths = Widths.of(heads, dim, scale_dtype, weights_dtype)
    kernels = gpu.load(programs.indexer, widths.heads, widths.dim, settings, None, False)
    if not rows or not keys:
        return None
    sizes = Sizes(rows, keys, offsets, paged=False)
    plan = make_plan(sizes, widths, settings, schedule, gpu.arch, gpu.sms)
    return Stages(kernels, gpu.sms, sizes, widths, plan)


def _as_int32(bounds: Tensor, keys: int) -> Tensor:
    return as_aligned(bounds if bounds.dtype == torch.int32 else bounds.clamp(0, keys).int())
