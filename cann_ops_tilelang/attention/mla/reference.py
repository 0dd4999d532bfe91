"""Sparse MLA and its writer in plain PyTorch. This is also the CPU implementation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.fp8 import E4M3_MAX, NAN_VALUE_BITS
from cann_ops_tilelang.attention.mla.cache import MAX_SLOTS, as_pages, rows_of, slot_count, tails_of
from cann_ops_tilelang.attention.mla.contract import LSE, query_dim
from cann_ops_tilelang.attention.mla.formats import BF16, CacheFormat, format_of
from cann_ops_tilelang.quantize.reference import quantize_fp8

# The most elements in a chunk's keys or scores, unless one query has more.
_CHUNK_ELEMENTS = 2**21
_MANTISSA_BITS = 23


class KeyList(NamedTuple):
    """A cache, and the rows of it that each query lists."""

    kv: Tensor
    indices: Tensor
    rope: Tensor | None = None
    offsets: Tensor | None = None
    format: CacheFormat = BF16
    kv_scale: float = 1.0


class _Chunk(NamedTuple):
    """Some queries and their lists, in FP32."""

    rows: slice
    q: Tensor  # [t, H, D]
    keys: Tensor  # [t, k, D], zero where an index is skipped
    valid: Tensor  # [t, k]
    slots: Tensor  # of the valid entries, in order. Those of a second cache follow the first's.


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
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    value_dim: int,
    cache_format: str | None,
    kv_scale: float,
) -> None:
    out.zero_()
    statistics.zero_()[LSE] = -torch.inf  # this back end's backward pass reads no plane
    first = KeyList(kv, indices, rope, offsets, format_of(kv, cache_format), kv_scale)
    for chunk in listed_chunks(q, q_rope, _with_extra(first, extra_kv, extra_indices)):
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
    grad_extra_kv: Tensor,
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
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    out: Tensor,
    _statistics: Tensor,
    key_gradients: bool,
) -> None:
    dim, value_dim = query_dim(q, q_rope), out.shape[2]
    width = max(dim, kv.shape[-1])
    key_lists = _with_extra(KeyList(kv, indices, rope, offsets), extra_kv, extra_indices)
    counts = [slot_count(each.kv) for each in key_lists]
    grad_keys = q.new_zeros((sum(counts) if key_gradients else 0, width), dtype=torch.float32)
    for gradient in (grad_q, grad_sinks, grad_q_rope):
        gradient.zero_()
    for chunk in listed_chunks(q, q_rope, key_lists):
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
        for gradient, rows in zip((grad_kv, grad_extra_kv), grad_keys.split(counts), strict=False):
            gradient.flatten(0, -2).copy_(rows[:, : kv.shape[-1]])
        if rope is not None:
            grad_rope.flatten(0, -2).copy_(grad_keys[:, kv.shape[-1] :])


def _with_extra(
    first: KeyList, extra_kv: Tensor | None, extra_indices: Tensor | None
) -> list[KeyList]:
    if extra_kv is None or extra_indices is None:
        return [first]
    return [first, first._replace(kv=extra_kv, indices=extra_indices, offsets=None)]


def listed_chunks(
    q: Tensor, q_rope: Tensor | None, key_lists: Sequence[KeyList]
) -> Iterator[_Chunk]:
    """A query's lists are joined, and end at the last valid entry of any in the chunk.

    A chunk with none is left out.
    """
    (tokens, heads, _), dim = q.shape, query_dim(q, q_rope)
    counts = [slot_count(each.kv) for each in key_lists]
    entries = sum(each.indices.shape[-1] for each in key_lists)
    step = max(_CHUNK_ELEMENTS // (max(entries, heads) * max(dim, heads)), 1)
    for first, count in chunks(tokens, step):
        rows = slice(first, first + count)
        of_lists = [
            slots_of(each.indices.flatten(1), each.offsets, rows, counts[n])
            for n, each in enumerate(key_lists)
        ]
        slots = torch.cat([own + sum(counts[:n]) for n, (own, _) in enumerate(of_lists)], 1)
        valid = torch.cat([own for _, own in of_lists], 1)
        if not valid.any():
            continue
        slots, valid = slots[valid], valid[:, : valid.any(0).nonzero().max() + 1]
        keys = q.new_zeros((valid.numel(), dim), dtype=torch.float32)
        places = valid.flatten().nonzero().flatten()
        for n, each in enumerate(key_lists):
            own = slots - sum(counts[:n])
            if (inside := (own >= 0) & (own < counts[n])).any():
                keys[places[inside]] = _read_keys(each, own[inside])[:, :dim]
        queries = q[rows] if q_rope is None else torch.cat((q[rows], q_rope[rows]), 2)
        yield _Chunk(rows, queries.float(), keys.unflatten(0, valid.shape), valid, slots)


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


def _read_keys(key_list: KeyList, slots: Tensor) -> Tensor:
    kv, kv_format = key_list.kv, key_list.format
    places = _pages_and_offsets(kv, slots)
    rows = rows_of(kv, kv_format)[places].contiguous()
    if key_list.rope is not None:
        rows = torch.cat((rows, as_pages(key_list.rope)[places]), 1)
    if not kv_format.quantized:
        return rows.float()
    if kv_format.uses_kv_scale:
        return rows.view(torch.float8_e4m3fn).float() * key_list.kv_scale
    with_scales = tails_of(kv, kv_format)[places] if kv_format.tail_bytes else rows
    groups, scales, rotary = _fields(rows, with_scales, kv_format)
    if kv_format.scale_bytes == 1:
        scales = scales.int() << _MANTISSA_BITS
    latent = groups.float() * scales.view(torch.float32)[..., None]
    return torch.cat((latent.flatten(1), rotary), 1)


@torch.no_grad()
def store_mla_kv(
    latent: Tensor,
    rope: Tensor | None,
    cache: Tensor,
    slot_mapping: Tensor,
    cache_format: str | None,
    kv_scale: float,
) -> None:
    slots = slot_mapping.long()
    tokens = ((slots >= 0) & (slots < slot_count(cache))).nonzero().flatten()
    if not len(tokens):
        return
    kv_format, places = format_of(cache, cache_format), _pages_and_offsets(cache, slots[tokens])
    stored, latent = rows_of(cache, kv_format), latent[tokens]
    rows = stored.new_zeros((len(tokens), stored.shape[-1]))
    if kv_format.scale_group:
        tails = rows.new_zeros((len(tokens), kv_format.tail_bytes))
        groups, scales, rotary = _fields(rows, tails if kv_format.tail_bytes else rows, kv_format)
        exact = groups.new_empty(groups.shape[:2], dtype=torch.float32)
        quantize_fp8(groups, exact, latent.reshape(groups.shape), True, kv_format.min_absmax)
        if kv_format.scale_bytes == 1:
            scales.copy_(exact.view(torch.int32) >> _MANTISSA_BITS)
        else:
            scales.copy_(exact.view(torch.uint8))
        if rope is not None:
            rotary.copy_(rope[tokens])
        if kv_format.tail_bytes:
            tails_of(cache, kv_format)[places] = tails
    else:
        keys = latent if rope is None else torch.cat((latent, rope[tokens]), 1)
        rows[:, : keys.shape[1]] = _saturate(keys, kv_scale) if kv_format.quantized else keys
    stored[places] = rows


def _saturate(keys: Tensor, kv_scale: float) -> Tensor:
    """The bytes of plain E4M3 values."""
    # With a number for the divisor, PyTorch might multiply by its reciprocal.
    quotient = keys.float() / keys.new_full((1,), kv_scale, dtype=torch.float32)
    values = quotient.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return values.view(torch.uint8).masked_fill_(quotient.isnan(), NAN_VALUE_BITS)


def _pages_and_offsets(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    page_size = as_pages(cache).shape[1]
    return slots // page_size, slots % page_size


def _fields(
    rows: Tensor, with_scales: Tensor, kv_format: CacheFormat
) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the groups of latent values, of their scales' bytes, and of the RoPE values."""
    values = rows[:, : kv_format.latent_dim].view(torch.float8_e4m3fn)
    scale_bytes = kv_format.scale_count * kv_format.scale_bytes
    return (
        values.unflatten(1, (-1, kv_format.scale_group)),
        with_scales.narrow(1, kv_format.scales_at, scale_bytes),
        rows[:, kv_format.rope_at :].view(torch.bfloat16)[:, : kv_format.rope_dim],
    )
