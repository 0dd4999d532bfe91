"""The indexer in plain PyTorch, stage by stage. This is also the CPU implementation."""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.hisa.contract import E4M3_MAX, MIN_POOLED_SCALE, Settings

# Key elements that one step holds in floating point. Steps this small stay in the CPU's caches.
_STEP_ELEMENTS = 2**21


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
) -> None:
    settings = Settings(block_size, block_topk, topk_tokens)
    out.fill_(-1)
    keys, dim = k.shape
    if not keys:
        return
    # The order of a mean's sum follows the layout.
    k, k_scale = k.contiguous(), k_scale.flatten().float().contiguous()
    pooled, pooled_scale = pool(k, k_scale, settings.block_size)
    pooled = pooled.double()

    step = max(1, _STEP_ELEMENTS // (dim * max(len(pooled), min(settings.candidates, keys))))
    for first_row in range(0, len(q), step):
        rows = slice(first_row, first_row + step)
        start = window_start[rows, None].long().clamp(0, keys)
        end = window_end[rows, None].long().clamp(0, keys)
        blocks = choose_blocks(q[rows], weights[rows], pooled, pooled_scale, start, end, settings)
        tokens = choose_tokens(q[rows], weights[rows], k, k_scale, blocks, start, end, settings)
        out[rows, : tokens.shape[1]] = torch.where(tokens < 0, -1, tokens - start)


def pool(k: Tensor, k_scale: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Each block's mean key in E4M3, and its factor."""
    step = _STEP_ELEMENTS // k.shape[1]
    means = []
    for keys, scales in zip(k.split(step), k_scale.split(step), strict=True):
        values = keys.float() * scales[:, None]
        whole = len(values) // block_size * block_size
        means.append(values[:whole].unflatten(0, (-1, block_size)).mean(1))
        if whole < len(values):
            means.append(values[whole:].mean(0, keepdim=True))
    mean = torch.cat(means)
    scale = (mean.abs().amax(1) / E4M3_MAX).clamp(min=MIN_POOLED_SCALE)
    return (mean / scale[:, None]).to(torch.float8_e4m3fn), scale


def score(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """FP32 scores ``[M, C]`` of the keys ``[C, D]``, or of each row's own keys ``[M, C, D]``.

    A score's bits do not depend on the shape of the call: E4M3 dot products are exact in FP64,
    whatever order BLAS adds them in, and the heads are summed in one fixed order.
    """
    terms = (q.double() @ keys.double().mT).float().relu_().mul_(weights[:, :, None])
    heads = terms.shape[1]
    while heads > 1:
        half = 1 << (heads - 1).bit_length() - 1
        terms[:, : heads - half] += terms[:, half:heads]
        heads = half
    return terms[:, 0] * scales


def choose_blocks(
    q: Tensor,
    weights: Tensor,
    pooled: Tensor,
    pooled_scale: Tensor,
    start: Tensor,
    end: Tensor,
    settings: Settings,
) -> Tensor:
    """The blocks that each row keeps, ascending, then -1."""
    first, last = start // settings.block_size, (end - 1) // settings.block_size
    blocks = torch.arange(len(pooled), device=q.device)
    visible = (first <= blocks) & (blocks <= last) & (start < end)
    rank = visible.long()
    if visible.sum(1).max() > settings.block_topk:
        rank = rank_of(score(q, weights, pooled, pooled_scale).bfloat16().float())
        rank.masked_fill_((blocks == first) | (blocks == last), 2**32)
    return best(blocks.expand_as(visible), visible, rank, settings.block_topk)


def choose_tokens(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor,
    blocks: Tensor,
    start: Tensor,
    end: Tensor,
    settings: Settings,
) -> Tensor:
    """The positions that each row keeps, ascending, then -1."""
    offsets = torch.arange(settings.block_size, device=q.device)
    tokens = (blocks[:, :, None] * settings.block_size + offsets).flatten(1)
    visible = (start <= tokens) & (tokens < end)
    rank = visible.long()
    if visible.sum(1).max() > settings.topk_tokens:
        safe = tokens.clamp(0, len(k) - 1)
        keys = k.view(torch.uint8).index_select(0, safe.flatten()).view(k.dtype)
        rank = rank_of(score(q, weights, keys.unflatten(0, safe.shape), k_scale[safe]))
    return best(tokens, visible, rank, settings.topk_tokens)


def rank_of(scores: Tensor) -> Tensor:
    """Integers in ``[0, 2**32)`` ordered like the scores, with -0.0 equal to 0.0 and NaN lowest."""
    magnitude = scores.abs().view(torch.int32).long()
    return (2**31 + torch.where(scores < 0, -magnitude, magnitude)).masked_fill_(scores.isnan(), 0)


def best(values: Tensor, visible: Tensor, rank: Tensor, count: int) -> Tensor:
    """The ``count`` visible values of highest rank, in their given order, then -1.

    Ties go to the earlier value. The result is no wider than its longest row.
    """
    width = values.shape[1]
    slots = torch.arange(width, device=values.device)
    order = torch.where(visible, rank * width + (width - 1 - slots), -1)
    top, kept = order.topk(min(count, int(visible.sum(1).max())), dim=1, sorted=False)
    kept = kept.masked_fill_(top < 0, width).sort(dim=1).values
    return torch.nn.functional.pad(values, (0, 1), value=-1).gather(1, kept)
