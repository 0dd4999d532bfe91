"""XAttention in plain PyTorch, which is also the CPU back end.

The estimate works in FP64 and rounds each stage's result to FP32, so that no result depends on how
a matrix product happens to be blocked. Each function fills the outputs that it is given first.
"""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.xattention import definitions
from cann_ops_tilelang.attention.xattention.prefill import make_prefill

# How many strided rows are scored at once. `chunk_size` can't ask for fewer, so it is ignored.
_STEP = 128


def xattn_estimate(
    sums: Tensor,
    mask: Tensor,
    query_states: Tensor,
    key_states: Tensor,
    block_size: int,
    stride: int,
    norm: float,
    threshold: float,
    head_thresholds: Tensor | None,
    _chunk_size: int,
    causal: bool,
    keep_sink: bool,
    keep_recent: bool,
    softcap: float | None,
) -> None:
    if not sums.numel():
        return
    q, k = query_states, key_states
    size, offset = block_size // stride, k.shape[2] - q.shape[2]
    scale = definitions.logit_scale(q.shape[3], stride, norm)
    sums.zero_()
    for head, key_head in _heads(q, k):
        queries, keys = _strided(q[head], stride, backwards=True), _strided(k[key_head], stride)
        for top in range(0, len(queries), _STEP):
            diagonal = offset // stride + top if causal else len(keys)
            scores = (queries[top : top + _STEP] @ keys[: diagonal + _STEP].T).float()
            scores, factor = _capped(scores, scale, softcap and softcap * LOG2_E)
            logits = _logits(scores, factor, diagonal)
            maxima, totals = _stats(logits)
            step_sums = _block_sums(logits, maxima, totals, size, len(logits), diagonal)
            sums[head][top // size :, : step_sums.shape[1]][: len(step_sums)] = step_sums

    thresholds = definitions.head_thresholds(sums, threshold, head_thresholds)
    diagonals = definitions.diagonal_blocks(offset, block_size)
    _choose(mask, sums, diagonals, thresholds, None, causal)
    if keep_sink:
        mask[..., 0] = True
    if keep_recent:
        for block in diagonals:
            mask.diagonal(block, 2, 3).fill_(True)


def flat_group_gemm_fuse_reshape(
    scores: Tensor,
    query_states: Tensor,
    key_states: Tensor,
    stride: int,
    chunk_start: int,
    is_causal: bool,
) -> None:
    q, k = query_states, key_states
    for head, key_head in _heads(q, k):
        scores[head] = _strided(q[head], stride, backwards=True) @ _strided(k[key_head], stride).T
    scores.tril_(definitions.diagonal(chunk_start, is_causal, *scores.shape[2:]))


def softmax_compute_partial_stats(
    maxima: Tensor,
    totals: Tensor,
    attn_weights_slice: Tensor,
    _reshaped_block_size: int,
    scale: float,
    chunk_start: int,
    kv_offset: int,
    is_causal: bool,
) -> None:
    scores = attn_weights_slice
    diagonal = definitions.diagonal(chunk_start - kv_offset, is_causal, *scores.shape[2:])
    for head, _ in _heads(scores, scores):
        maxima[head], totals[head] = _stats(_logits(scores[head], scale, diagonal))


def merge_softmax_stats(
    maxima: Tensor, totals: Tensor, m_chunks: list[Tensor], l_chunks: list[Tensor]
) -> None:
    chunk_maxima, chunk_totals = torch.stack(m_chunks, -1), torch.stack(l_chunks, -1)
    maxima.copy_(_maximum(chunk_maxima))
    totals.copy_((chunk_totals * _weights(chunk_maxima, maxima)).sum(-1))


def softmax_normalize_and_block_sum(
    sums: Tensor,
    attn_weights_slice: Tensor,
    m_global: Tensor,
    l_global: Tensor,
    reshaped_block_size: int,
    chunk_start: int,
    real_q_len: int,
    scale: float,
    kv_offset: int,
    is_causal: bool,
) -> None:
    scores = attn_weights_slice
    diagonal = definitions.diagonal(chunk_start - kv_offset, is_causal, *scores.shape[2:])
    real_rows = max(real_q_len - chunk_start, 0)
    for head, _ in _heads(scores, scores):
        logits = _logits(scores[head], scale, diagonal)
        sums[head] = _block_sums(
            logits, m_global[head], l_global[head], reshaped_block_size, real_rows, diagonal
        )


def find_blocks_chunked(
    mask: Tensor,
    input_tensor: Tensor,
    current_index: int,
    threshold: float,
    head_thresholds: Tensor | None,
    num_to_choose: int | None,
    decoding: bool,
    mode: str,
    causal: bool,
) -> None:
    sums = input_tensor
    count, causal = definitions.choice(sums.shape[3], num_to_choose, decoding, mode, causal)
    thresholds = definitions.head_thresholds(sums, threshold, head_thresholds)
    _choose(mask, sums, range(current_index, current_index + 1), thresholds, count, causal)


def block_sparse_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    block_size: int,
    causal: bool,
    softmax_scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> None:
    (q_length, dim), k_length = q.shape[2:], k.shape[2]
    offset = k_length - q_length if causal else k_length
    key_positions = torch.arange(k_length, device=q.device)
    for head, key_head in _heads(q, k):
        keys, values = k[key_head].float(), v[key_head].float()
        for top, kept in zip(range(0, q_length, block_size), mask[head], strict=True):
            queries = q[head][top : top + block_size].float()
            last_seen = offset + top + torch.arange(len(queries), device=q.device)[:, None]
            chosen = key_positions[kept[key_positions // block_size]]
            chosen = chosen[chosen <= last_seen[-1]]
            hidden = chosen > last_seen
            scores, scale = _capped(queries @ keys[chosen].T, softmax_scale or dim**-0.5, softcap)
            row_max = _maximum(scores.masked_fill_(hidden, -math.inf))[:, None]
            # Large scores could overflow if they were scaled before the subtraction.
            logits = (scores - row_max).mul_(scale)
            rows = logits.softmax(-1) @ values[chosen]
            if sinks is not None:
                # The keys' share of the softmax is the sigmoid of their lse minus the sink.
                lead = row_max.double() * scale - sinks[head[1]] + logits.logsumexp(-1, True)
                rows *= lead.sigmoid()
            out[head][top : top + block_size] = rows.masked_fill_(hidden.all(-1, True), 0)


xattention_prefill = make_prefill(xattn_estimate, block_sparse_attention)


def _heads(q: Tensor, k: Tensor) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """The index of each query head, and of its key head."""
    group = q.shape[1] // max(k.shape[1], 1)
    pairs = itertools.product(range(q.shape[0]), range(q.shape[1]))
    return [((batch, head), (batch, head // group)) for batch, head in pairs]


def _strided(states: Tensor, stride: int, backwards: bool = False) -> Tensor:
    """`[L, D]` as strided rows, `[ceil(L / stride), stride * D]`, padded with zeros."""
    rows = pad(states, (0, 0, 0, -len(states) % stride)).unflatten(
        0, (ceil_div(len(states), stride), stride)
    )
    return (rows.flip(1) if backwards else rows).flatten(1).double()


def _future(matrix: Tensor, diagonal: int) -> Tensor:
    return matrix.new_ones(matrix.shape, dtype=torch.bool).triu_(diagonal + 1)


def _capped(scores: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, float]:
    """The scores after the softcap's tanh, if any, and the factor that makes them logits."""
    return (scores, scale) if softcap is None else ((scores * (scale / softcap)).tanh_(), softcap)


def _logits(scores: Tensor, scale: float, diagonal: int) -> Tensor:
    return (scores.float() * scale).masked_fill_(_future(scores, diagonal), -math.inf)


def _maximum(values: Tensor) -> Tensor:
    """Each row's maximum, or -inf. As on a GPU, NaN is ignored here and shows in the row's sum."""
    return pad(values.masked_fill(values.isnan(), -math.inf), (0, 1), value=-math.inf).amax(-1)


def _weights(logits: Tensor, maxima: Tensor) -> Tensor:
    return (logits.double() - maxima.masked_fill(maxima == -math.inf, 0)[..., None]).exp2_()


def _stats(logits: Tensor) -> tuple[Tensor, Tensor]:
    maxima = _maximum(logits)
    return maxima, _weights(logits, maxima).sum(-1).float()


def _block_sums(
    logits: Tensor, maxima: Tensor, totals: Tensor, size: int, real_rows: int, diagonal: int
) -> Tensor:
    shares = _weights(logits, maxima) / totals.masked_fill(totals == 0, math.inf)[:, None]
    shares.tril_(diagonal)[real_rows:] = 0
    rows, columns = (ceil_div(count, size) for count in shares.shape)
    shares = pad(shares, (0, -shares.shape[1] % size, 0, -shares.shape[0] % size))
    return shares.view(rows, size, columns, size).sum((1, 3))


def _choose(
    mask: Tensor, sums: Tensor, first: range, thresholds: Tensor, count: int | None, causal: bool
) -> None:
    """Drop a block if it and all lighter ones fit into the slack, which is total minus target.

    `first` holds the first row's diagonal blocks. With a `count`, each block weighs 1.
    """
    rows, blocks = sums.shape[2:]
    block = torch.arange(blocks, device=sums.device)
    diagonal = first.start + torch.arange(rows, device=sums.device)[:, None]
    visible = (block < diagonal + len(first)) | (not causal)
    competes = ((block > 0) & (block < diagonal)) | (not causal)
    for head, _ in _heads(sums, sums):
        row_sums = sums[head].double()
        masses = row_sums.where(row_sums > 0, 0)
        if count is None:
            total, future = row_sums.sum(-1, True), row_sums.where(~visible, 0).sum(-1, True)
            weights, slack = masses, total - thresholds[head[1]] * total - future
            # Blocks whose sums underflowed would fit into a slack of zero.
            slack.masked_fill_(thresholds[head[1]] >= 1, -1)
        else:
            weights, slack = torch.ones_like(masses), visible.sum(-1, True) - count
        lightest_first = masses.argsort(dim=-1, descending=True, stable=True).flip(-1)
        fits = weights.where(competes, 0).gather(-1, lightest_first).cumsum(-1) <= slack
        mask[head] = visible & ~(competes & fits.scatter(-1, lightest_first, fits))
