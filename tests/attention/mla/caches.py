"""Caches and tokens for the writer, and what it should leave in them."""

import torch

from cann_ops_tilelang import store_mla_kv
from tests.attention.mla import oracle
from tests.attention.mla.inputs import (
    ROWS,
    Random,
    format_in,
    lay_out,
    poison,
    same_bits,
    settings_of,
)

_BYTES = {"fp8": 656, "vllm-ascend": 656, "v4": 584}


def new_cache(device, form, rows=ROWS, width=576):
    dtype = torch.bfloat16 if format_in(form) == "bf16" else torch.uint8
    form, width = form.removesuffix("+extra"), _BYTES.get(format_in(form), width)
    return lay_out(poison(torch.empty(rows, width, dtype=dtype, device=device)), form)[0]


def tokens_of(device, count, seed=0, form="flat"):
    """Slices of one projection. The groups' magnitudes lie on both sides of the scale's floor."""
    random = Random(device, seed)
    if format_in(form) == "v4":
        projection = random.normal(count, 34, 64) * (16 * random.uniform(count, 34, 1) - 13).exp()
        return projection.bfloat16().flatten(1)[:, 1536:2048].split([448, 64], 1)
    projection = random.normal(count, 17, 128) * (9 * random.uniform(count, 17, 1) - 6).exp()
    return projection.bfloat16().flatten(1)[:, 1536:2112].split([512, 64], 1)


def expected_rows(latent, rope, cache, cache_format=None, kv_scale=1.0):
    if oracle.is_quantized(cache) and cache.shape[-1] in _BYTES.values():
        return oracle.quantized_rows(latent, rope, cache_format)
    rows = latent if rope is None else torch.cat((latent, rope), 1)
    rows = torch.nn.functional.pad(rows, (0, cache.shape[-1] - rows.shape[1]))
    return oracle.plain_rows(rows, kv_scale) if oracle.is_quantized(cache) else rows


def memory_of(tensor):
    tensor = tensor.view(torch.uint8) if oracle.is_quantized(tensor) else tensor
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def check_store(latent, rope, cache, slots, store=store_mla_kv, **settings):
    """Looks at all the memory under the cache, with its gaps."""
    memory = memory_of(cache).clone()
    expected = memory.as_strided(cache.shape, cache.stride(), cache.storage_offset())
    (tokens,) = torch.where((slots >= 0) & (slots < cache.shape[:-1].numel()))
    rows = expected_rows(latent, rope, cache, **settings)[tokens]
    oracle.put_rows(expected, slots[tokens].long(), rows)
    assert store(latent, rope, cache, slots, **settings) is None
    assert same_bits(memory_of(cache), memory)


def write(device, form, count, slots=None, rows=ROWS):
    """Check `count` tokens in a new cache."""
    slots = distinct_slots(device, count, rows) if slots is None else slots
    tokens = tokens_of(device, count, form=form)
    check_store(*tokens, new_cache(device, form, rows), slots, **settings_of(form))


def distinct_slots(device, count, rows=ROWS):
    return Random(device, count).uniform(rows).argsort()[:count]
