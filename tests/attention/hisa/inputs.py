"""Seeded inputs for the indexer's tests."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    k_scale: Tensor
    weights: Tensor
    cu_seqlen_ks: Tensor
    cu_seqlen_ke: Tensor

    def to(self, device):
        return Inputs(*(tensor.to(device) for tensor in self))

    def rows(self, rows):
        q, k, k_scale, weights, starts, ends = self
        q = q.view(torch.uint8)[rows].view(FP8)
        return Inputs(q, k, k_scale, weights[rows], starts[rows], ends[rows])


def bounds(windows):
    return torch.tensor(windows, dtype=torch.int32).reshape(-1, 2).T.contiguous().unbind()


def causal(rows, keys):
    """Windows from key 0, whose ends are spread evenly up to the last key."""
    return [(0, keys - (rows - 1 - row) * keys // rows) for row in range(rows)]


def scattered(rows, keys, seed=0):
    """Unaligned windows that have nothing to do with one another. The first holds every key."""
    rng = random.Random(seed)
    others = [sorted(rng.randint(0, keys) for _ in range(2)) for _ in range(rows)]
    return [(0, keys), *others][:rows]


def at_least(length, rows, keys, seed=0):
    """Unaligned windows of `length` keys or more. The first holds every key."""
    rng = random.Random(seed)
    spare = [sorted(rng.randint(0, keys - length) for _ in range(2)) for _ in range(rows)]
    return [(0, keys), *((start, end + length) for start, end in spare)][:rows]


def sample(rows, count=48):
    """As many rows as the oracle has time for, spread evenly and with both ends."""
    return sorted({round(i * (rows - 1) / (count - 1)) for i in range(count)}) if rows else []


def noise(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(0))


def normal(windows, keys, heads=64, dim=128, seed=0):
    rng = torch.Generator().manual_seed(seed)
    return Inputs(
        torch.randn(len(windows), heads, dim, generator=rng).to(FP8),
        torch.randn(keys, dim, generator=rng).to(FP8),
        torch.rand(keys, generator=rng) + 0.5,
        torch.randn(len(windows), heads, generator=rng),
        *bounds(windows),
    )


def integers(windows, keys, block_size=128, heads=64, dim=128, seed=0):
    """Small integers, so that every back end computes every score exactly, and many tie.

    A key is its block's mean plus noise that cancels inside the block. Each mean has a largest
    element of 7, so it is quantised with the factor 1/64 and nothing is rounded. A summed query
    is rounded, but alike everywhere, and its dot products have few enough bits for tensor cores.
    """
    rng = torch.Generator().manual_seed(seed)

    def draw(limit, *shape):
        return torch.randint(-limit, limit + 1, shape, generator=rng, dtype=torch.int8)

    blocks = -(-keys // block_size)
    means = draw(1, blocks, 1, dim)
    means[:, :, 0] = 7
    noise = draw(1, blocks, block_size // 2, dim)
    k = (means + torch.cat([noise, -noise], dim=1)).flatten(0, 1)[:keys]
    # Keys are stored multiplied by 1, 2 or 4, which their factor undoes.
    stretch = 2.0 ** (draw(1, keys) + 1)
    return Inputs(
        draw(1, len(windows), heads, dim).to(FP8),
        (k * stretch[:, None]).to(FP8),
        1 / stretch,
        draw(1, len(windows), heads).float(),
        *bounds(windows),
    )


def with_scores(windows, scores, heads=64, dim=128):
    """Inputs for which key n scores exactly `scores[n]`, for every row."""
    q = torch.zeros(len(windows), heads, dim)
    k = torch.zeros(len(scores), dim, dtype=FP8)
    weights = torch.zeros(len(windows), heads)
    q[:, 0, 0] = k[:, 0] = weights[:, 0] = 1
    return Inputs(q.to(FP8), k, scores.float(), weights, *bounds(windows))


def with_estimates(windows, estimates, heads=64, dim=128):
    """Inputs for which key n has the estimate `448 * estimates[n]`, for every row.

    Its score is `estimates[n]` times a whole number, which has no part in the estimate. The rows
    take turns at four kinds, so that the picks lie on every side of the candidates' cut:

        random, and often 0    -1    rising with n    falling with n
    """
    keys, rows = len(estimates), torch.arange(len(windows))
    drawn = torch.randint(-2048, 4096, (keys,), generator=torch.Generator().manual_seed(1)).relu()
    rising = torch.arange(keys) * 4096 // keys
    numbers = torch.stack([drawn, torch.ones_like(rising), rising, 4095 - rising], 1).short()
    places = torch.tensor([1, 16, 256], dtype=torch.int16)
    k = torch.zeros(keys, dim, dtype=FP8)
    k[:, 0], k[:, 1:13] = 1, (numbers[:, :, None] // places % 16).flatten(1).to(FP8)

    # The ReLU silences head 0. In the summed query, heads 1 and 2 cancel.
    q, weights = torch.zeros(len(rows), heads, dim), torch.zeros(len(rows), heads)
    q[:, 0, 0] = weights[:, 0] = -1
    q[rows[:, None], 1, 1 + rows[:, None] % 4 * 3 + torch.arange(3)] = places.float()
    q[:, 2] = -q[:, 1]
    weights[:, 1:3] = torch.where(rows[:, None] % 4 == 1, -1, 1)
    return Inputs(q.to(FP8), k, estimates.float(), weights, *bounds(windows))
