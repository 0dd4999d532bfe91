"""The indexer in plain PyTorch, stage by stage. This is also the CPU implementation."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.fp8 import E4M3_MAX
from cann_ops_tilelang.attention.hisa.contract import MAX_KEYS, MIN_POOLED_SCALE, Settings
from cann_ops_tilelang.quantize.reference import quantize_fp8

# Key elements that one step holds in floating point. Steps this small stay in the CPU's caches.
_STEP_ELEMENTS = 2**21

# Without blocks: the rows at a time, and the keys that they score and rank at a time.
_ROWS, _SCORED_KEYS, _RANKED_KEYS = 16, 2**9, 2**15

# E4M3 vectors and their scales.
Keys = tuple[Tensor, Tensor]
# Gives the keys at some positions of one sequence.
Fetch = Callable[[Tensor], Keys]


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
) -> None:
    settings = Settings(k_block_size, block_topk, topk_tokens, candidate_topk)
    out.fill_(-1)
    k_scale = k_scale.flatten().float()
    start, end = (bound.long().clamp(0, len(k)) for bound in (cu_seqlen_ks, cu_seqlen_ke))

    edges = start.new_tensor([0, len(k)])
    if sequence_offsets is not None:
        edges = torch.cat([edges[:1], sequence_offsets.clamp(0, len(k)), edges[1:]]).cummax(0)[0]
    owner = torch.searchsorted(edges[:-1], start.contiguous(), right=True) - 1
    first, last = edges[owner], edges[owner + 1]
    start, end = start - first, end.minimum(last) - first

    live = (start < end).nonzero().flatten()
    owners, order = owner[live].sort(stable=True)
    sequences, counts = owners.unique_consecutive(return_counts=True)
    for sequence, rows in zip(sequences.tolist(), live[order].split(counts.tolist()), strict=True):
        own = slice(*edges[sequence : sequence + 2].tolist())
        keys = k[own], k_scale[own]
        means = None if block_topk is None else pool(*keys, k_block_size)
        pick(out, rows, q, weights, start, end, functools.partial(_take, *keys), means, settings)


def _take(vectors: Tensor, scales: Tensor, index: Tensor) -> Keys:
    taken = vectors.view(torch.uint8).index_select(0, index.flatten())  # bytes have more operators
    return taken.view(vectors.dtype).unflatten(0, index.shape), scales[index]


def pick(
    out: Tensor,
    rows: Tensor,
    q: Tensor,
    weights: Tensor,
    window_start: Tensor,
    window_end: Tensor,
    fetch: Fetch,
    means: Keys | None,
    settings: Settings,
) -> None:
    """Write the picks of `rows`, whose windows lie in one sequence. Only blocks need `means`."""
    step = _ROWS
    if means is not None:
        means = means[0].double(), means[1]
        widest = max(
            len(means[0]), min(settings.max_kept_keys, len(means[0]) * settings.block_size)
        )
        step = max(1, _STEP_ELEMENTS // (q.shape[2] * widest))

    def steps(chosen: Tensor) -> Iterator[tuple[Tensor, Keys, Tensor, Tensor]]:
        for first, size in chunks(len(chosen), step):
            part = chosen[first : first + size]
            yield part, _take(q, weights, part), window_start[part, None], window_end[part, None]

    def write(part: Tensor, tokens: Tensor, start: Tensor) -> None:
        out[part, : tokens.shape[1]] = torch.where(tokens < 0, -1, tokens - start).int()

    if (count := settings.candidate_topk) is not None:
        long = window_end[rows] - window_start[rows] > settings.exact_keys
        for part, queries, start, end in steps(rows[long]):
            by_estimate = functools.partial(estimate, summed_query(*queries))
            candidates = choose_among_all(by_estimate, fetch, start, end, count)
            write(part, rescore(*queries, fetch, candidates, settings.topk_tokens), start)
        rows = rows[~long]

    for part, queries, start, end in steps(rows):
        if means is None:
            by_score = functools.partial(score, *queries)
            tokens = choose_among_all(by_score, fetch, start, end, settings.topk_tokens)
        else:
            blocks = choose_blocks(*queries, *means, start, end, settings)
            tokens = choose_tokens(*queries, fetch, blocks, start, end, settings)
        write(part, tokens, start)


def pool(k: Tensor, k_scale: Tensor, block_size: int) -> Keys:
    """Each block's mean key in E4M3, and its scale. Its bits depend on that block alone."""
    step = _STEP_ELEMENTS // k.shape[1]
    sums = []
    for keys, scales in zip(k.split(step), k_scale.split(step), strict=True):
        values = keys.float() * scales[:, None]
        if short := -len(values) % block_size:
            values = torch.nn.functional.pad(values, (0, 0, 0, short))
        sums.append(_sum_by_halves(values.unflatten(0, (-1, block_size))).clone())
    counts = (len(k) - torch.arange(0, len(k), block_size)).clamp(max=block_size)
    mean = torch.cat(sums) / counts[:, None]
    scale = (mean.abs().amax(1) / E4M3_MAX).clamp(min=MIN_POOLED_SCALE)
    return (mean / scale[:, None]).to(torch.float8_e4m3fn), scale


def _sum_by_halves(terms: Tensor) -> Tensor:
    """Over the second axis, in place. The order of `sum` would follow the shape and the threads."""
    count = terms.shape[1]
    while count > 1:
        half = 1 << (count - 1).bit_length() - 1
        terms[:, : count - half] += terms[:, half:count]
        count = half
    return terms[:, 0]


def score(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """FP32 scores ``[M, C]`` of the keys ``[C, D]``, or of each row's own keys ``[M, C, D]``.

    A score's bits do not depend on the shape of the call: E4M3 dot products are exact in FP64,
    whatever order BLAS adds them in, and the heads are summed in one fixed order.
    """
    terms = (q.double() @ keys.double().mT).float().relu_().mul_(weights[:, :, None])
    return _sum_by_halves(terms) * scales


def summed_query(q: Tensor, weights: Tensor) -> Tensor:
    """``[M, D]`` in E4M3. Its scale is positive, so it would change no order, and is dropped."""
    total = _sum_by_halves(q.float() * weights[:, :, None])
    values = q.new_empty(total.shape)
    quantize_fp8(values, total.new_empty(len(total)), total, power_of_two=False)
    return values


def estimate(summed: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """Estimates ``[M, C]`` of the keys ``[C, D]``, rounded to BF16. The dot products are exact."""
    return ((summed.double() @ keys.double().mT).float() * scales).bfloat16().float()


def choose_blocks(
    q: Tensor,
    weights: Tensor,
    means: Tensor,
    mean_scales: Tensor,
    start: Tensor,
    end: Tensor,
    settings: Settings,
) -> Tensor:
    """The blocks that each row keeps, ascending, then -1."""
    first, last = start // settings.block_size, (end - 1) // settings.block_size
    blocks = torch.arange(len(means), device=q.device)
    visible = (first <= blocks) & (blocks <= last) & (start < end)
    rank, count = visible.long(), settings.max_kept_keys // settings.block_size
    if visible.sum(1).max() > count:
        rank = rank_of(score(q, weights, means, mean_scales).bfloat16().float())
        rank.masked_fill_((blocks == first) | (blocks == last), 2**32)
    return best(blocks.expand_as(visible), visible, rank, count)


def choose_tokens(
    q: Tensor,
    weights: Tensor,
    fetch: Fetch,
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
        rank = rank_of(score(q, weights, *fetch(tokens.where(visible, 0))))
    return best(tokens, visible, rank, settings.topk_tokens)


def rescore(q: Tensor, weights: Tensor, fetch: Fetch, candidates: Tensor, count: int) -> Tensor:
    """The same among each row's `candidates`, which are ascending and all visible."""
    scores = [score(q, weights, *fetch(part)) for part in candidates.split(_SCORED_KEYS, dim=1)]
    return best(candidates, candidates >= 0, rank_of(torch.cat(scores, dim=1)), count)


def choose_among_all(
    value_of: Callable[[Tensor, Tensor], Tensor],
    fetch: Fetch,
    start: Tensor,
    end: Tensor,
    count: int,
) -> Tensor:
    """The same among all visible keys, by `value_of` the keys and their scales.

    Only the best so far are held, so memory is bounded.
    """
    lowest, must_score = int(start.min()), (end - start).max() > count
    best_so_far = start.new_empty((len(start), 0))
    for first, size in chunks(int(end.max()) - lowest, _RANKED_KEYS):
        tokens = torch.arange(size, device=start.device) + lowest + first
        order = MAX_KEYS - 1 - tokens  # below the rank, so that ties go to the lower position
        if must_score:
            scores = [value_of(*fetch(part)) for part in tokens.split(_SCORED_KEYS)]
            order = rank_of(torch.cat(scores, dim=1)) * MAX_KEYS + order
        candidates = torch.cat(
            [best_so_far, order.where((start <= tokens) & (tokens < end), -1)], dim=1
        )
        best_so_far = candidates.topk(min(count, candidates.shape[1]), dim=1, sorted=False).values
    kept = (
        (MAX_KEYS - 1 - best_so_far % MAX_KEYS).where(best_so_far >= 0, MAX_KEYS).sort(dim=1).values
    )
    return kept.where(kept < MAX_KEYS, -1)


def rank_of(scores: Tensor) -> Tensor:
    """Integers in ``[0, 2**32)`` ordered like the scores, with -0.0 equal to 0.0 and NaN lowest."""
    magnitude = scores.abs().view(torch.int32).long()
    return (2**31 + torch.where(scores < 0, -magnitude, magnitude)).masked_fill_(scores.isnan(), 0)


def best(values: Tensor, visible: Tensor, rank: Tensor, count: int) -> Tensor:
    """The ``count`` visible values of highest rank, in their given order, then -1.

    Ties go to the earlier value. The result is no wider than its longest row.
    """
    width = values.shape[1]
    columns = torch.arange(width, device=values.device)
    order = torch.where(visible, rank * width + (width - 1 - columns), -1)
    top, kept = order.topk(min(count, int(visible.sum(1).max())), dim=1, sorted=False)
    kept = kept.masked_fill_(top < 0, width).sort(dim=1).values
    return torch.nn.functional.pad(values, (0, 1), value=-1).gather(1, kept)
