"""`selected_attention` on a GPU. `branch.py` has the launches that `native` shares."""

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.nsa.contract import MAX_TOKENS, scale_of
from cann_ops_tilelang.attention.nsa.cuda.launcher import list_sequences
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS
from cann_ops_tilelang.attention.nsa.selected.cuda import programs
from cann_ops_tilelang.attention.nsa.selected.cuda.branch import (
    BackwardInputs,
    Finished,
    RowConstants,
    fill_without_keys,
    plan_branch,
)


def selected_attention(
    out: Tensor,
    statistics: Tensor,
    sequences: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    cu_seqlens: Tensor,
    softmax_scale: float | None,
    schedule: str,
    cu_seqlens_k: Tensor | None,
) -> None:
    gpu, topk, cached = gpu_of(q), block_indices.shape[2], cu_seqlens_k is not None
    branch = plan_branch(q, k, sequences, block_size, topk, schedule, gpu.sms, cached=cached)
    shape = branch.shape
    kernels = gpu.load(programs.forward, shape.heads, shape.blocks)
    list_sequences(gpu, sequences, shape.tokens, shape.key_rows, cu_seqlens, cu_seqlens_k)
    if branch.is_empty:
        fill_without_keys(out, statistics)
        return
    block_indices = _as_int32(block_indices)
    branch.attend(
        kernels,
        q=as_aligned(q),
        k=as_aligned(k),
        v=as_aligned(v),
        block_indices=block_indices,
        sequences=sequences,
        scale=scale_of(q, softmax_scale),
        out=out,
        statistics=statistics,
    )


def selected_attention_backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_out: Tensor,
    grad_statistics: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    out: Tensor,
    statistics: Tensor,
    sequences: Tensor,
    block_size: int,
    softmax_scale: float | None,
    schedule: str,
) -> None:
    gpu, topk = gpu_of(q), block_indices.shape[2]
    branch = plan_branch(q, k, sequences, block_size, topk, schedule, gpu.sms, backward=True)
    shape = branch.shape
    kernels = gpu.load(programs.backward, shape.heads, shape.blocks)
    if branch.is_empty:
        return
    inputs = BackwardInputs(as_aligned(q), as_aligned(k), as_aligned(v), as_aligned(grad_out))
    out, statistics = as_aligned(out), as_aligned(statistics)
    block_indices, scale = _as_int32(block_indices), scale_of(q, softmax_scale)
    # Without a gradient, the kernel still takes a tensor of that shape, and does not read it.
    grad_or_unread = statistics if grad_statistics is None else as_aligned(grad_statistics)

    def preprocess(first_head: int, heads: int) -> RowConstants:
        row_constants = statistics.new_empty((shape.tokens, heads, ROW_CONSTANTS))
        kernels.preprocess(
            out=out,
            grad_out=inputs.grad_out,
            statistics=statistics,
            grad_statistics=grad_or_unread,
            has_grad_statistics=int(grad_statistics is not None),
            row_constants=row_constants,
            first_head=first_head,
        )
        return RowConstants(row_constants, first_head)

    def combine(finished: Finished) -> None:
        if branch.key_major:
            kernels.combine_gradients(
                routes=finished.routes,
                partials=finished.partials,
                partial_statistics=None,
                scale=scale,
                first_head=finished.first_head,
                chunk_heads=finished.heads,
                first_token=finished.first_token,
                chunk_tokens=finished.tokens,
                out=grad_q,
                statistics=None,
            )

    branch.differentiate(
        kernels,
        inputs,
        block_indices=block_indices,
        sequences=sequences,
        scale=scale,
        grad_q=grad_q,
        grad_k=grad_k,
        grad_v=grad_v,
        constants_of=preprocess,
        finish=combine,
    )


def _as_int32(block_indices: Tensor) -> Tensor:
    if block_indices.dtype == torch.int64:
        block_indices = block_indices.clamp(-1, MAX_TOKENS).int()
    return block_indices.contiguous()
