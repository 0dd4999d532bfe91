"""Caches and tokens for the writer, and what it should leave in them."""

import torch

from cann_ops_tilelang import store_mla_kv
from tests.attention.mla import oracle
from tests.attention.mla.inputs import (
    ROWS,
    Random,
    lay_out,
    poison,
    same_bits,
)


def new_cache(device, form, rows=ROWS, width=576):
    dtype, width = (torch.uint8, 656) if "fp8" in form else (torch.bfloat16, width)
    return lay_out(poison(torch.empty(rows, width, dtype=dtype, device=device)), form)[0]


def tokens_of(device, count, seed=0):
    """Slices of one projection. The groups' magnitudes lie on both sides of the scale's floor."""
    random = Random(device, seed)
    projection = random.normal(count, 17, 128) * (9 * random.uniform(count, 17, 1) - 6).exp()
    return projection.bfloat16().flatten(1)[:, 1536:2112].split([512, 64], 1)


def expected_rows(latent, rope, cache):
    if cache.dtype == torch.uint8:
        return oracle.quantized_rows(latent, rope)
    rows = latent if rope is None else torch.cat((latent, rope), 1)
    return torch.nn.functional.pad(rows, (0, cache.shape[-1] - rows.shape[1]))


def memory_of(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def check_store(latent, rope, cache, slots, store=store_mla_kv):
    """Looks at all the memory under the cache, with its gaps."""
    memory = memory_of(cache).clone()
    expected = memory.as_strided(cache.shape, cache.stride(), cache.storage_offset())
    (tokens,) = torch.where((slots >= 0) & (slots < cache.shape[:-1].numel()))
    rows = expected_rows(latent, rope, cache)[tokens]
    expected[torch.unravel_index(slots[tokens].long(), cache.shape[:-1])] = rows
    assert store(latent, rope, cache, slots) is None
    assert same_bits(memory_of(cache), memory)


def distinct_slots(device, count, rows=ROWS):
    return Random(device, count).uniform(rows).argsort()[:count]
