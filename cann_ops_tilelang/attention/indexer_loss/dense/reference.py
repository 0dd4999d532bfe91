"""The dense loss in plain PyTorch. This is also the CPU implementation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang.attention.indexer_loss.reference import row_losses

# The most elements in a chunk's dot products, unless one row has more.
_CHUNK_ELEMENTS = 2**20
# A chunk computes every key from its first window to its last, so more rows would waste more.
_CHUNK_ROWS = 128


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
    starts, ends = (bounds.long().clamp(0, len(k)) for bounds in (cu_seqlen_ks, cu_seqlen_ke))
    teacher_k = teacher_k[:, None] if teacher_k.dim() == 2 else teacher_k
    total = q.new_zeros((), dtype=torch.float64)
    for gradient in (grad_q, grad_k, grad_weights):
        gradient.zero_()
    for rows, span in _chunks(starts, ends, max(q.shape[1], teacher_q.shape[1])):
        positions = torch.arange(span.start, span.stop, device=q.device)
        valid = (positions >= starts[rows, None]) & (positions < ends[rows, None])
        own_lse, factors = (None if each is None else each[rows] for each in (lse, row_weights))
        mass = _mass(teacher_q[rows], teacher_k[span], softmax_scale, own_lse, valid)
        keys = k[span].where(valid.any(0)[:, None], 0)  # Padding between two windows may be NaN.
        losses = row_losses(q[rows], keys, weights[rows], mass, valid, factors)
        total += losses.loss
        if query_gradients:
            grad_q[rows], grad_weights[rows] = losses.query_gradients()
        if key_gradients:
            grad_k[span] += losses.key_gradients()
    loss.copy_(total)


def _chunks(starts: Tensor, ends: Tensor, heads: int) -> Iterator[tuple[slice, slice]]:
    """Neighbouring rows, and the keys from the first that any of them sees to the last."""
    for first, count in chunks(len(starts), _CHUNK_ROWS):
        if whole := _span(starts, ends, slice(first, first + count)):
            step = max(_CHUNK_ELEMENTS // (heads * (whole.stop - whole.start)), 1)
            for done, size in chunks(count, step):
                rows = slice(first + done, first + done + size)
                if span := _span(starts, ends, rows):
                    yield rows, span


def _span(starts: Tensor, ends: Tensor, rows: slice) -> slice | None:
    sees = starts[rows] < ends[rows]
    return slice(int(starts[rows][sees].min()), int(ends[rows][sees].max())) if sees.any() else None


def _mass(q: Tensor, k: Tensor, scale: float, lse: Tensor | None, valid: Tensor) -> Tensor:
    """[t, S], from the teacher's `q` [t, heads, Dt] and `k` [S, kv heads, Dt]."""
    groups = q.float().transpose(0, 1).unflatten(0, (k.shape[1], -1))
    logits = (groups.flatten(1, 2) @ k.float().permute(1, 2, 0)).mul_(scale)
    logits = logits.view(q.shape[1], *valid.shape)
    if lse is None:
        return logits.masked_fill_(~valid, -torch.inf).softmax(2).sum(0)
    return logits.sub_(lse.T[..., None]).exp_().sum(0)
