"""Caches of random MLA rows, in BF16 or in 656 bytes."""

import torch
from torch import Tensor

from cann_ops_tilelang import store_mla_kv
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang.attention.mla.formats import BF16, FP8_DS_MLA, LATENT_DIM, ROPE_DIM

PAGE_SIZE = 64

_ROWS_AT_A_TIME = 2**18


def row_bytes(quantized: bool) -> int:
    return (FP8_DS_MLA if quantized else BF16).row_bytes


def random_tokens(count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Their latent and their RoPE values."""
    latent, rope = (
        torch.randn(count, dim, generator=rng, device=rng.device, dtype=torch.bfloat16)
        for dim in (LATENT_DIM, ROPE_DIM)
    )
    return latent, rope


def random_rows(pages: int, quantized: bool, rng: torch.Generator) -> Tensor:
    shape = pages, PAGE_SIZE, row_bytes(quantized)
    cache = torch.empty(shape, dtype=torch.uint8, device=rng.device)
    if not quantized:
        return cache.view(torch.bfloat16).normal_(generator=rng)
    for first, count in chunks(pages * PAGE_SIZE, _ROWS_AT_A_TIME):
        slots = torch.arange(first, first + count, device=rng.device)
        store_mla_kv(*random_tokens(count, rng), cache, slots)
    return cache
