"""A call with a cache on a GPU.

nsa_extend   list_sequences, append_tokens, the compression's matmuls, write_entries, and then
                 for few tokens:   attend_entries, choose_blocks, attend_tokens, combine_splits
                 for more:         the forward pass of `native`
nsa_commit   commit, after the layer's output projection
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import Gpu, gpu_of
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.nsa.contract import Settings, scale_of
from cann_ops_tilelang.attention.nsa.cuda.launcher import list_sequences
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.decode import prefill
from cann_ops_tilelang.attention.nsa.decode.contract import Contents
from cann_ops_tilelang.attention.nsa.decode.cuda import programs
from cann_ops_tilelang.attention.nsa.decode.cuda.plan import (
    Scratch,
    Splits,
    StepPlan,
    make_step_plan,
)
from cann_ops_tilelang.attention.nsa.native.cuda import launcher as native


def nsa_extend(
    out: Tensor,
    token_info: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    k_position: Tensor,
    keys: Tensor,
    values: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    recent_keys: Tensor,
    lengths: Tensor,
    max_length: int,
    settings: Sequence[int],
    rope_theta: float | None,
    softmax_scale: float | None,
    schedule: str,
) -> None:
    gpu, tokens = gpu_of(q), q.shape[0]
    kernels, plan = _plan_extension(gpu, q.shape, keys.shape, dtype_name(q), *settings)
    if plan is None:
        return
    scratch = plan.workspace.allocate(q)
    if plan.splits is None:
        scratch.new_lengths.copy_(lengths)
    list_sequences(gpu, scratch.sequences, tokens, tokens, cu_seqlens)

    has_rope, log2_theta = (0, 0.0) if rope_theta is None else (1, math.log2(rope_theta))
    kernels.append_tokens(
        q=as_aligned(q),
        k=as_aligned(k),
        v=as_aligned(v),
        k_position=as_aligned(k_position),
        sequences=scratch.sequences,
        keys=keys,
        values=values,
        recent_keys=recent_keys,
        lengths=lengths,
        max_length=max_length,
        has_rope=has_rope,
        log2_theta=log2_theta,
        token_info=token_info,
        new_lengths=scratch.new_lengths,
        rotated_q=scratch.rotated_q,
        candidate_info=scratch.candidate_info,
        k_windows=scratch.k_windows,
        v_windows=scratch.v_windows,
    )
    torch.bmm(scratch.k_windows, k_weight, out=scratch.k_mapped)
    torch.bmm(scratch.v_windows, v_weight, out=scratch.v_mapped)
    kernels.write_entries(
        k_mapped=scratch.k_mapped,
        v_mapped=scratch.v_mapped,
        candidate_info=scratch.candidate_info,
        k_compressed=k_compressed,
        v_compressed=v_compressed,
        has_rope=has_rope,
        log2_theta=log2_theta,
    )

    cache = Contents(keys, values, k_compressed, v_compressed, recent_keys, scratch.new_lengths)
    if plan.splits is None:
        prefill.attend(
            native.nsa_attention,
            out,
            scratch.rotated_q,
            gates,
            cu_seqlens,
            cache,
            max_length,
            settings,
            softmax_scale,
            schedule,
        )
    else:
        scale = scale_of(q, softmax_scale)
        _decode(kernels, out, gates, cache, token_info, scale, plan.splits, scratch)


def nsa_commit(
    out: Tensor,
    token_info: Tensor,
    k: Tensor,
    recent_keys: Tensor,
    lengths: Tensor,
    max_length: int,
) -> None:
    tokens, kv_heads, dim = k.shape
    kernels = gpu_of(k).load(programs.committing, kv_heads, dim, dtype_name(k), dtype_name(out))
    if tokens:
        kernels.commit(
            out=out,
            token_info=token_info,
            k=as_aligned(k),
            recent_keys=recent_keys,
            lengths=lengths,
            max_length=max_length,
        )


def _decode(
    kernels: Kernels,
    out: Tensor,
    gates: Tensor,
    cache: Contents,
    token_info: Tensor,
    scale: float,
    splits: Splits,
    scratch: Scratch,
) -> None:
    kernels.attend_entries(
        q=scratch.rotated_q,
        k=cache.k_compressed,
        v=cache.v_compressed,
        token_info=token_info,
        scale=scale,
        splits=splits.compressed,
        all_scores=scratch.scores,
        split_stats=scratch.split_stats,
        partials=scratch.partials,
    )
    kernels.choose_blocks(
        scores=scratch.scores,
        split_stats=scratch.split_stats,
        token_info=token_info,
        scale=scale,
        splits=splits.compressed,
        block_indices=scratch.block_indices,
    )
    kernels.attend_tokens(
        q=scratch.rotated_q,
        k=cache.k,
        v=cache.v,
        token_info=token_info,
        scale=scale,
        compressed_splits=splits.compressed,
        selected_splits=splits.selected,
        sliding_splits=splits.sliding,
        block_indices=scratch.block_indices,
        split_stats=scratch.split_stats,
        partials=scratch.partials,
    )
    kernels.combine_splits(
        split_stats=scratch.split_stats,
        partials=scratch.partials,
        gates=as_aligned(gates),
        scale=scale,
        compressed_splits=splits.compressed,
        selected_splits=splits.selected,
        sliding_splits=splits.sliding,
        out=out,
    )


@functools.lru_cache(maxsize=256)
def _plan_extension(
    gpu: Gpu, q_shape: torch.Size, cache_shape: torch.Size, dtype: str, *settings: int
) -> tuple[Kernels, StepPlan | None]:
    """It loads the kernels for calls of any length. A call with no tokens has no plan."""
    (tokens, query_heads, dim), (sequences, capacity, kv_heads, _) = q_shape, cache_shape
    heads, config = Heads(kv_heads, query_heads // kv_heads, dim, dtype), Settings(*settings)
    kernels = gpu.load(programs.extending, heads, config)
    native.load_forward(gpu, heads, config)
    if not tokens:
        return kernels, None
    return kernels, make_step_plan(heads, config, tokens, sequences, capacity, gpu.sms)
