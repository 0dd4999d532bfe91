"""Caches of random MLA rows, in BF16 or quantised, as DeepSeek-V3.2 and V4 have them."""

import torch
from torch import Tensor

from cann_ops_tilelang import store_mla_kv
from cann_ops_tilelang._sizes import ceil_div, chunks
from cann_ops_tilelang.attention.mla.formats import BF16, FP8_DS_MLA, FP8_V4, LATENT_DIM, ROPE_DIM

PAGE_SIZE = 64

_ROWS_AT_A_TIME = 2**18


def row_bytes(quantized: bool) -> int:
    return (FP8_DS_MLA if quantized else BF16).row_bytes


def v4_row_bytes(quantized: bool) -> int:
    return FP8_V4.token_bytes if quantized else 2 * LATENT_DIM


def random_tokens(
    count: int, rng: torch.Generator, latent_dim: int = LATENT_DIM
) -> tuple[Tensor, Tensor]:
    """Their latent and their RoPE values."""
    latent, rope = (
        torch.randn(count, dim, generator=rng, device=rng.device, dtype=torch.bfloat16)
        for dim in (latent_dim, ROPE_DIM)
    )
    return latent, rope


def random_rows(
    pages: int, quantized: bool, rng: torch.Generator, cache_format: str | None = None
) -> Tensor:
    shape = pages, PAGE_SIZE, row_bytes(quantized)
    cache = torch.empty(shape, dtype=torch.uint8, device=rng.device)
    return _filled(cache, quantized, LATENT_DIM, rng, cache_format)


def random_v4_rows(pages: int, quantized: bool, rng: torch.Generator) -> Tensor:
    """Engines pad a quantised page to a whole number of rows."""
    page_bytes, unit = PAGE_SIZE * v4_row_bytes(quantized), FP8_V4.row_bytes if quantized else 1
    shape = pages, ceil_div(page_bytes, unit) * unit
    cache = torch.zeros(shape, dtype=torch.uint8, device=rng.device)[:, :page_bytes]
    return _filled(cache.unflatten(1, (PAGE_SIZE, -1)), quantized, FP8_V4.latent_dim, rng)


def _filled(
    cache: Tensor,
    quantized: bool,
    latent_dim: int,
    rng: torch.Generator,
    cache_format: str | None = None,
) -> Tensor:
    if not quantized:
        return cache.view(torch.bfloat16).normal_(generator=rng)
    for first, count in chunks(len(cache) * PAGE_SIZE, _ROWS_AT_A_TIME):
        slots = torch.arange(first, first + count, device=rng.device)
        store_mla_kv(
            *random_tokens(count, rng, latent_dim), cache, slots, cache_format=cache_format
        )
    return cache
