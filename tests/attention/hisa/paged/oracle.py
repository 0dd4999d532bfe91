"""The paged ops' definitions, on top of the flat indexer's. No code is the package's."""

import itertools

import ml_dtypes
import numpy as np
import torch

from tests.attention.hisa.inputs import FP8, Inputs, bounds
from tests.attention.hisa.oracle import Oracle
from tests.quantize.oracle import quantize


@np.errstate(invalid="ignore")
def pool(keys, scales):
    """The bytes of each page's mean, and its factor."""
    values = keys.view(FP8).float().cpu().numpy() * scales.cpu().numpy()[..., None]
    mean = values.mean(axis=1, dtype=np.float64).astype(np.float32)
    factor = np.maximum(np.abs(mean).max(axis=1) / np.float32(448), np.float32(1e-10))
    pooled = (mean / factor[:, None]).astype(ml_dtypes.float8_e4m3fn)
    return torch.from_numpy(pooled.view(np.uint8)), torch.from_numpy(factor)


def store(cache, k, slots, power_of_two):
    """Writes a cache on the CPU, and returns the pages that it touched."""
    values, bits = quantize(k, power_of_two)
    rows = [row for row, slot in enumerate(slots) if 0 <= slot < cache.scales.numel()]
    pages = [slots[row] // cache.page for row in rows]
    offsets = [slots[row] % cache.page for row in rows]
    cache.keys[pages, offsets] = values[rows]
    cache.scales.view(torch.int32)[pages, offsets] = bits[rows]
    return sorted(set(pages))


@np.errstate(invalid="ignore")
def picks(batch, rows):
    """Those rows of the result, whatever the batch's integers hold."""
    setting, cache, lengths = batch.setting, batch.cache, batch.context_lens.tolist()
    edges = itertools.accumulate((max(edge, 0) for edge in batch.cu_seqlens_q.tolist()), max)
    found = dict.fromkeys(rows, [-1] * setting.topk)
    for table, (first, last) in zip(
        batch.block_table.cpu(), itertools.pairwise(edges), strict=True
    ):
        own = [row for row in rows if first <= row < last]
        if not own or not len(cache.keys):
            continue
        table = table[: max(0, *(lengths[row] for row in own)) // setting.page + 1].long()
        exists = (table >= 0) & (table < len(cache.keys))
        k = cache.keys[table * exists].cpu().flatten(0, 1).view(FP8)
        k_scale = cache.scales[table * exists].cpu().where(exists[:, None], torch.nan).flatten()
        q, windows = batch.q.view(torch.uint8)[own].view(FP8), [(0, lengths[row]) for row in own]
        flat = Oracle(Inputs(q, k, k_scale, batch.weights[own], *bounds(windows)), **setting.flat)
        for i, row in enumerate(own):
            found[row] = flat.row(i)
            if setting.slots:
                found[row] = slots_of(torch.tensor(found[row]), table.where(exists, -1), cache.page)
                found[row] = found[row].tolist()
    return list(found.values())


def slots_of(positions, table, page):
    """-1 stays, and so does a page of -1."""
    slots = table[:, None] * page + torch.arange(page, device=table.device)
    return torch.nn.functional.pad(slots.flatten().clamp(min=-1), (0, 1), value=-1)[positions]
