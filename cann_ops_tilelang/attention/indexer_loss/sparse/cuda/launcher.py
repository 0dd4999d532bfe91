"""`indexer_loss` on a GPU."""

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import fixed_point, lists
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda import plan, programs
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.plan import KeyGradient


def indexer_loss(
    loss: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_weights: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    target: Tensor,
    offsets: Tensor | None,
    row_weights: Tensor | None,
    query_gradients: bool,
    key_gradients: bool,
) -> None:
    gpu, (tokens, heads, dim) = gpu_of(q), q.shape
    form = plan.form_for(heads, dim, dtype_name(weights))
    # Only the keys' gradient is added in an order that varies. In fixed point, a key's scale
    # depends on every query, so all chunks are bounded before any is added.
    deterministic = key_gradients and torch.are_deterministic_algorithms_enabled()
    steps = [(query_gradients, KeyGradient.FLOATS if key_gradients else KeyGradient.NONE)]
    if deterministic:
        steps = [(False, KeyGradient.BOUNDS), (query_gradients, KeyGradient.FIXED_POINT)]
    loaded = [gpu.load(programs.loss, form, *step) for step in steps]
    rounding = gpu.load(programs.rounding) if deterministic else None
    if not indices.numel() or not k.numel():
        for result in (loss, grad_q, grad_k, grad_weights):
            result.zero_()
        return

    work = plan.chunks_for(tokens, indices.shape[-1])
    scratch, row_losses = work.workspace.allocate(q), loss.new_empty(tokens)
    q, k = as_aligned(q, strided=True), as_aligned(k, strided=True)
    weights, indices, target = weights.contiguous(), lists.as_matrix(indices), target.contiguous()
    offsets, words_per_offset = lists.as_words(offsets, indices)
    factors = row_losses if row_weights is None else row_weights.contiguous()
    sums, bounds = fixed_point.new_sums(k, *k.shape) if deterministic else (grad_k.zero_(), None)
    for kernels in loaded:
        for first_query, query_count in chunks(tokens, work.queries):
            kernels.loss(
                q=q,
                k=k,
                weights=weights,
                indices=indices,
                offsets=offsets,
                words_per_offset=words_per_offset,
                target=target,
                row_weights=factors,
                has_row_weights=int(row_weights is not None),
                row_losses=row_losses,
                grad_q=grad_q if query_gradients else None,
                grad_weights=grad_weights if query_gradients else None,
                grad_k=sums if key_gradients else None,
                bounds=bounds,
                slots=scratch.slots,
                row_scores=scratch.scores,
                first_query=first_query,
                query_count=query_count,
            )
    if rounding is not None:
        kernels = rounding
        kernels.round_sums(sums=sums, bounds=bounds, out=grad_k, first_column=0)
    torch.sum(row_losses, 0, out=loss)
