"""Sparse MLA and its writer in plain PyTorch. This is also the CPU implementation."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang.attention.mla.cache import MAX_SLOTS, as_pages, slot_count
from cann_ops_tilelang.attention.mla.contract import LSE, query_dim
from cann_ops_tilelang.attention.mla.formats import CacheFormat, format_of
from cann_ops_tilelang.quantize.reference import quantize_fp8

# The most elements in a chunk's keys or scores, unless one query has more.
_CHUNK_ELEMENTS = 2**21


class _Chunk(NamedTuple):
    """Some queries and their lists, in FP32."""

    rows: slice
    q: Tensor  # [t, H, D]
    keys: Tensor  # [t, k, D], zero where an index is skipped
    valid: Tensor  # [t, k]
    slots: Tensor  # of the valid entries, in order


class _Softmax(NamedTuple):
    among_keys: Tensor  # [t, H, k], as if there were no sink
    keys_share: Tensor  # [t, H], the fraction of the softmax's mass that the sink leaves
    sink_share: Tensor
    lse: Tensor

    @property
    def probabilities(self) -> Tensor:
        return self.among_keys * self.keys_share[..., None]


def sparse_mla_forward(
    out: Tensor,
    statistics: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    q_rope: Tensor | None,
    value_dim: int,
) -> None:
    out.zero_()
    statistics.zero_()[LSE] = -torch.inf  # this back end's backward pass reads no plane
    for chunk in listed_chunks(q, kv, indices, rope, offsets, q_rope):
        softmax = _softmax(chunk, softmax_scale, sinks)
        statistics[LSE, chunk.rows] = softmax.lse
        out[chunk.rows] = softmax.probabilities @ chunk.keys[..., :value_dim]


sparse_mla_into = torch.no_grad()(sparse_mla_forward)


def sparse_mla_backward(
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_rope: Tensor,
    grad_sinks: Tensor,
    grad_q_rope: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    q_rope: Tensor | None,
    out: Tensor,
    _statistics: Tensor,
    key_gradients: bool,
) -> None:
    dim, value_dim = query_dim(q, q_rope), out.shape[2]
    width = max(dim, kv.shape[-1])
    grad_keys = q.new_zeros((slot_count(kv) if key_gradients else 0, width), dtype=torch.float32)
    for gradient in (grad_q, grad_sinks, grad_q_rope):
        gradient.zero_()
    for chunk in listed_chunks(q, kv, indices, rope, offsets, q_rope):
        softmax = _softmax(chunk, softmax_scale, sinks)
        probabilities, grad = softmax.probabilities, grad_out[chunk.rows].float()
        grad_probabilities = grad @ chunk.keys[..., :value_dim].mT
        delta = (probabilities * grad_probabilities).sum(2)
        grad_scores = probabilities * (grad_probabilities - delta[..., None]) * softmax_scale
        if grad_lse is not None:
            through_lse = softmax.among_keys * (grad_lse[chunk.rows, :, None] * softmax_scale)
            grad_scores += through_lse.where(chunk.valid[:, None], 0)
        grad_queries = grad_scores @ chunk.keys
        grad_q[chunk.rows] = grad_queries[..., : q.shape[2]]
        if q_rope is not None:
            grad_q_rope[chunk.rows] = grad_queries[..., q.shape[2] :]
        if sinks is not None:
            grad_sinks -= (softmax.sink_share * delta).sum(0)
        if key_gradients:
            grad_listed = grad_scores.mT @ chunk.q
            grad_listed[..., :value_dim] += probabilities.mT @ grad
            grad_keys[:, :dim].index_add_(0, chunk.slots, grad_listed[chunk.valid])

    if key_gradients:
        grad_kv.flatten(0, -2).copy_(grad_keys[:, : kv.shape[-1]])
        if rope is not None:
            grad_rope.flatten(0, -2).copy_(grad_keys[:, kv.shape[-1] :])


def listed_chunks(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    rope: Tensor | None,
    offsets: Tensor | None,
    q_rope: Tensor | None,
) -> Iterator[_Chunk]:
    """A chunk's lists end at the last valid entry of any. A chunk with none is left out."""
    (tokens, heads, _), dim, indices = q.shape, query_dim(q, q_rope), indices.flatten(1)
    step = max(_CHUNK_ELEMENTS // (max(indices.shape[1], heads) * max(dim, heads)), 1)
    for first, count in chunks(tokens, step):
        rows = slice(first, first + count)
        slots, valid = slots_of(indices, offsets, rows, slot_count(kv))
        if not valid.any():
            continue
        slots, valid = slots[valid], valid[:, : valid.any(0).nonzero().max() + 1]
        keys = q.new_zeros((*valid.shape, dim), dtype=torch.float32)
        keys[valid] = _read_keys(kv, rope, slots)[:, :dim]
        queries = q[rows] if q_rope is None else torch.cat((q[rows], q_rope[rows]), 2)
        yield _Chunk(rows, queries.float(), keys, valid, slots)


def slots_of(
    indices: Tensor, offsets: Tensor | None, rows: slice, keys: int
) -> tuple[Tensor, Tensor]:
    """Those of some rows of `indices` [T, K], and which of them are valid."""
    slots = indices[rows].long()
    if offsets is not None:
        # The clamp keeps the sum from wrapping around, and what is outside stays outside.
        slots += offsets[rows, None].long().clamp(-MAX_SLOTS - 1, MAX_SLOTS)
    return slots, (indices[rows] >= 0) & (slots >= 0) & (slots < keys)


def _softmax(chunk: _Chunk, scale: float, sinks: Tensor | None) -> _Softmax:
    skipped = ~chunk.valid[:, None]
    empty = skipped.all(2)
    scores = (chunk.q @ chunk.keys.mT).masked_fill_(skipped, -torch.inf)
    row_max = scores.amax(2).masked_fill_(empty, 0)
    among_keys = ((scores - row_max[..., None]) * scale).exp_()
    row_sum = among_keys.sum(2).masked_fill_(empty, 1)
    # In FP32, a large maximum would round away the sum, and with it the sink's share.
    lse = row_max.double() * scale + row_sum.log()
    lead = lse - (-torch.inf if sinks is None else sinks)
    keys_share, sink_share = (
        each.sigmoid().float().masked_fill_(empty, 0) for each in (lead, -lead)
    )
    among_keys /= row_sum[..., None]
    return _Softmax(among_keys, keys_share, sink_share, lse.float().masked_fill_(empty, -torch.inf))


def _read_keys(kv: Tensor, rope: Tensor | None, slots: Tensor) -> Tensor:
    rows = as_pages(kv)[_pages_and_offsets(kv, slots)]
    if (cache_format := format_of(kv)).quantized:
        values, scales, rotary = _fields(rows.contiguous(), cache_format)
        return torch.cat(((values.float() * scales[..., None]).flatten(1), rotary), 1)
    if rope is not None:
        rows = torch.cat((rows, as_pages(rope)[_pages_and_offsets(rope, slots)]), 1)
    return rows.float()


@torch.no_grad()
def store_mla_kv(latent: Tensor, rope: Tensor | None, cache: Tensor, slot_mapping: Tensor) -> None:
    slots = slot_mapping.long()
    tokens = ((slots >= 0) & (slots < slot_count(cache))).nonzero().flatten()
    if not len(tokens):
        return
    rows = cache.new_zeros((len(tokens), cache.shape[-1]))
    if (cache_format := format_of(cache)).quantized:
        values, scales, rotary = _fields(rows, cache_format)
        groups = latent[tokens].unflatten(1, (-1, cache_format.scale_group))
        quantize_fp8(values, scales, groups, True, cache_format.min_absmax)
    else:
        values, rotary = rows.tensor_split([latent.shape[1]], 1)
        values.copy_(latent[tokens])
    if rope is not None:
        rotary.copy_(rope[tokens])
    as_pages(cache)[_pages_and_offsets(cache, slots[tokens])] = rows


def _pages_and_offsets(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    page_size = as_pages(cache).shape[1]
    return slots // page_size, slots % page_size


def _fields(rows: Tensor, cache_format: CacheFormat) -> tuple[Tensor, Tensor, Tensor]:
    """Views of quantised rows: the groups of latent values, their scales, and the RoPE values."""
    values, scales, rotary = rows.tensor_split([cache_format.scales_at, cache_format.rope_at], 1)
    groups = values.view(torch.float8_e4m3fn).unflatten(1, (-1, cache_format.scale_group))
    return groups, scales.view(torch.float32), rotary.view(torch.bfloat16)
