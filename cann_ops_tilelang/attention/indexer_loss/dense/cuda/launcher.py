"""`dense_indexer_loss` on a GPU."""

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.indexer_loss.dense.cuda import programs
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.plan import plan_for


def dense_indexer_loss(
    loss: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_weights: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    teacher_q: Tensor,
    teacher_k: Tensor,
    softmax_scale: float,
    lse: Tensor | None,
    row_weights: Tensor | None,
    query_gradients: bool,
    key_gradients: bool,
) -> None:
    (tokens, heads, dim), (_, teacher_heads, teacher_dim), keys = q.shape, teacher_q.shape, len(k)
    gpu = gpu_of(q)
    kernels = gpu.load(programs.loss, dim, teacher_dim, lse is not None)
    loss.zero_()
    grad_k.zero_()
    if not tokens or not keys:
        grad_q.zero_()
        grad_weights.zero_()
        return

    plan = plan_for(tokens, keys, heads, teacher_heads)
    scratch = plan.workspace.allocate(q)
    k, teacher_k = _with_heads(k), _with_heads(teacher_k)
    # What is not wanted or not given has no rows, and neither has a chunk of it.
    grad_q = grad_q.view(tokens * query_gradients, heads, dim)
    grad_weights = grad_weights.view(tokens * query_gradients, heads)
    grad_k = grad_k.view(keys * key_gradients, dim)
    row_weights = loss.new_empty(0) if row_weights is None else row_weights
    for first, count in chunks(tokens, plan.chunk_rows):
        rows = slice(first, first + count)
        starts, ends = _as_int32(cu_seqlen_ks[rows], keys), _as_int32(cu_seqlen_ke[rows], keys)
        chunk_teacher_q = as_aligned(teacher_q[rows], strided=True)
        losses = scratch.row_losses[:count]
        kernels.plan_groups(
            starts=starts,
            ends=ends,
            keys=keys,
            strips=len(scratch.masses),
            min_height=plan.min_height,
            table=scratch.table,
            state=scratch.state,
            turns=scratch.turns,
        )
        kernels.transpose(
            by_row=as_aligned(weights[rows].float()),
            factor=1.0,
            state=scratch.state,
            by_head=scratch.weights,
        )
        if lse is None:
            kernels.teacher_lse(
                teacher_q=chunk_teacher_q,
                teacher_k=teacher_k,
                scale=softmax_scale * LOG2_E,
                starts=starts,
                ends=ends,
                table=scratch.table,
                state=scratch.state,
                shifts=scratch.shifts,
            )
        else:
            kernels.transpose(
                by_row=as_aligned(lse[rows]),
                factor=-LOG2_E,
                state=scratch.state,
                by_head=scratch.shifts,
            )
        kernels.rounds(
            q=as_aligned(q[rows], strided=True),
            k=k,
            weights=scratch.weights,
            teacher_q=chunk_teacher_q,
            teacher_k=teacher_k,
            shifts=scratch.shifts,
            scale=softmax_scale * LOG2_E,
            starts=starts,
            ends=ends,
            row_weights=as_aligned(row_weights[rows]),
            masses=scratch.masses,
            scores=scratch.scores,
            grad_scores=scratch.grad_scores,
            losses=losses,
            grad_q=grad_q[rows],
            grad_weights=grad_weights[rows],
            grad_k=grad_k,
            table=scratch.table,
            state=scratch.state,
            turns=scratch.turns,
            ctas=gpu.sms,
        )
        loss += losses.sum()


def _with_heads(keys: Tensor) -> Tensor:
    return as_aligned(keys[:, None] if keys.dim() == 2 else keys, strided=True)


def _as_int32(bounds: Tensor, keys: int) -> Tensor:
    return as_aligned(bounds if bounds.dtype is torch.int32 else bounds.clamp(0, keys).int())
