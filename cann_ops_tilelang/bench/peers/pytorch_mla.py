"""Sparse MLA and its writer as one would first write them. Every index and slot must be valid."""

import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.mla.formats import FP8_DS_MLA, LATENT_DIM, format_of
from cann_ops_tilelang.bench.peers import pytorch_quantize

# Keys gathered at a time: 1.1 GiB in BF16.
_GATHERED = 2**20


def attend(q: Tensor, kv: Tensor, indices: Tensor, softmax_scale: float) -> Tensor:
    """A gather and two BF16 matmuls, in chunks of queries."""
    step = ceil_div(_GATHERED, indices.shape[1])
    outs = []
    for queries, listed in zip(q.split(step), indices.split(step), strict=True):
        rows = kv.flatten(0, -2).index_select(0, listed.flatten()).unflatten(0, listed.shape)
        keys = dequantize(rows) if format_of(kv).quantized else rows
        outs.append((queries @ keys.mT * softmax_scale).softmax(-1) @ keys[..., :LATENT_DIM])
    return torch.cat(outs)


def dequantize(rows: Tensor) -> Tensor:
    values, scales, rope = rows.tensor_split([FP8_DS_MLA.scales_at, FP8_DS_MLA.rope_at], -1)
    groups = values.view(torch.float8_e4m3fn).bfloat16().unflatten(-1, (-1, FP8_DS_MLA.scale_group))
    latent = groups * scales.view(torch.float32).bfloat16()[..., None]
    return torch.cat((latent.flatten(-2), rope.view(torch.bfloat16)), -1)


def store(latent: Tensor, rope: Tensor, cache: Tensor, slots: Tensor) -> None:
    parts = [latent, rope]
    if format_of(cache).quantized:
        values, scales = pytorch_quantize.in_pytorch(
            latent.unflatten(1, (-1, FP8_DS_MLA.scale_group)), power_of_two=True
        )
        parts = [part.view(torch.uint8).flatten(1) for part in (values, scales, rope)]
    cache.flatten(0, 1)[slots] = torch.cat(parts, 1)
