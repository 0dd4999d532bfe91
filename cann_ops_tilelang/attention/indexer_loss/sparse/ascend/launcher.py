"""Launches `indexer_loss`."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._ascend.sparse.lists import as_words, padded_width
from cann_ops_tilelang._ascend.sparse.operands import as_heads
from cann_ops_tilelang._sizes import chunks, even_share
from cann_ops_tilelang._torch.autograd import refuse_if_deterministic
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.cache import divider

from . import programs

# These bound a chunk. Its slots, columns and scores then take 48 MiB, and stay in L2.
_MAX_ENTRIES, _MAX_QUERIES = 2**22, 4096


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
    if key_gradients:
        refuse_if_deterministic("the gradient of indexer_loss's keys on Ascend")
    chip, (tokens, _, dim) = chip_of(q.device), q.shape
    kernels = chip.load(programs.loss, dim)
    grad_k.zero_()
    grad_weights.zero_()
    if not indices.numel() or not k.numel():
        loss.zero_()
        grad_q.zero_()
        return

    width, key_bytes = (
        padded_width(indices.shape[-1]),
        as_aligned(k, strided=True).view(torch.uint8),
    )
    chunk = even_share(tokens, min(_MAX_ENTRIES // width, _MAX_QUERIES))
    row_losses, (page_factor, page_shift) = chip.empty((tokens,), torch.float32), divider(1)
    for first, count in chunks(tokens, chunk):
        queries = slice(first, first + count)
        slots = chip.empty((count, 1, width), torch.uint32)
        columns = chip.empty((count, width), torch.uint32)
        scores = chip.empty((count, width), torch.float32)
        lengths, counted = (chip.empty((count,), torch.int32) for _ in range(2))
        listed = as_aligned(indices[queries].flatten(1))
        words, words_per_offset = as_words(offsets, queries, listed)
        kernels.lists(
            places=slots,
            lengths=lengths,
            columns=columns,
            has_columns=1,
            indices=listed,
            offsets=words,
            words_per_offset=words_per_offset,
            slot_count=len(k),
            page_factor=page_factor,
            page_shift=page_shift,
            step=1,
            gap=0,
            rope_step=1,
            rope_gap=0,
        )
        q_chunk, own_weights = as_heads(q[queries]), as_aligned(weights[queries].float())
        kernels.scores(
            scores=scores, q=q_chunk, k=key_bytes, weights=own_weights, slots=slots, lengths=lengths
        )
        # A kernel can't take None, so it gets some tensor of the right shape for what it won't use.
        kernels.row_losses(
            row_losses=row_losses[queries],
            counted=counted,
            scores=scores,
            columns=columns,
            lengths=lengths,
            target=as_aligned(target[queries]),
            row_weights=row_losses[queries]
            if row_weights is None
            else as_aligned(row_weights[queries]),
            has_row_weights=int(row_weights is not None),
        )
        if query_gradients or key_gradients:
            kernels.gradients(
                grad_q=grad_q[queries] if query_gradients else q_chunk,
                grad_k=grad_k if key_gradients else scores.view(-1, dim),
                grad_weights=grad_weights[queries] if query_gradients else own_weights,
                q=q_chunk,
                k=key_bytes,
                weights=own_weights,
                grad_scores=scores,
                slots=slots,
                lengths=counted,
                query_gradients=int(query_gradients),
                key_gradients=int(key_gradients),
            )
    torch.sum(row_losses, 0, out=loss)
