"""Sparse MLA and its writer as one would first write them. Every index and slot must be valid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.mla.cache import rows_of, tails_of
from cann_ops_tilelang.attention.mla.formats import FP8_DS_MLA, LATENT_DIM, CacheFormat, format_of
from cann_ops_tilelang.bench.peers import pytorch_quantize

# Keys gathered at a time: 1.1 GiB in BF16.
_GATHERED = 2**20


def attend(
    q: Tensor,
    lists: Sequence[Sequence[Tensor]],
    softmax_scale: float,
    sinks: Tensor | None = None,
    cache_format: str | None = None,
) -> Tensor:
    """A gather and two BF16 matmuls, in chunks of queries. `lists` pairs caches and indices."""
    outs = []
    step = ceil_div(_GATHERED, sum(indices.shape[1] for _, indices in lists))
    for first in range(0, len(q), step):
        queries = slice(first, first + step)
        parts = [_gather(kv, indices[queries], cache_format) for kv, indices in lists]
        keys = torch.cat(parts, 1) if parts[1:] else parts[0]
        scores = q[queries] @ keys.mT * softmax_scale
        if sinks is not None:
            scores = torch.cat((scores, sinks[:, None].to(q.dtype).expand(len(keys), -1, 1)), 2)
        outs.append(scores.softmax(-1)[..., : keys.shape[1]] @ keys[..., :LATENT_DIM])
    return torch.cat(outs)


def _gather(kv: Tensor, indices: Tensor, cache_format: str | None) -> Tensor:
    form = format_of(kv, cache_format)
    if form.tail_bytes:
        place = indices // kv.shape[1], indices % kv.shape[1]
        rows, exponents = rows_of(kv, form)[place], tails_of(kv, form)[place]
        return _dequantize(rows, (exponents[..., : form.scale_count] - 127.0).exp2(), form)
    rows = kv.flatten(0, -2).index_select(0, indices.flatten()).unflatten(0, indices.shape)
    return in_bf16(rows, cache_format)


def in_bf16(rows: Tensor, cache_format: str | None) -> Tensor:
    """Rows that are in BF16 already, or have 656 bytes."""
    if not (form := format_of(rows, cache_format)).quantized:
        return rows
    scales = rows[..., form.scales_at :].view(torch.float32)[..., : form.scale_count]
    return _dequantize(rows, scales, form)


def _dequantize(rows: Tensor, scales: Tensor, form: CacheFormat) -> Tensor:
    values = rows[..., : form.latent_dim].view(torch.float8_e4m3fn).bfloat16()
    latent = values.unflatten(-1, (-1, form.scale_group)) * scales.bfloat16()[..., None]
    rope = rows[..., form.rope_at :].view(torch.bfloat16)[..., : form.rope_dim]
    return torch.cat((latent.flatten(-2), rope), -1)


def store(latent: Tensor, rope: Tensor, cache: Tensor, slots: Tensor) -> None:
    parts = [latent, rope]
    if format_of(cache).quantized:
        values, scales = pytorch_quantize.in_pytorch(
            latent.unflatten(1, (-1, FP8_DS_MLA.scale_group)), power_of_two=True
        )
        parts = [part.view(torch.uint8).flatten(1) for part in (values, scales, rope)]
    cache.flatten(0, 1)[slots] = torch.cat(parts, 1)
