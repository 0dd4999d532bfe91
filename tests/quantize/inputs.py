"""Seeded inputs for the quantiser, and for the cache's writer."""

import torch


def wide_range(*shape, dtype=torch.bfloat16, seed=0):
    """Vectors whose sizes lie on both sides of the floor of 1e-4."""
    rng = torch.Generator().manual_seed(seed)
    size = 10 ** (10 * torch.rand(*shape[:-1], 1, generator=rng) - 6)
    return (torch.randn(shape, generator=rng) * size).to(dtype)


def special(dim, dtype):
    """For each odd value, one vector that is full of it and one that holds it once."""
    info = torch.finfo(dtype)
    odd = [0, torch.nan, torch.inf, info.max, info.tiny, info.tiny * info.eps, 1e-4, 448, 7]
    odd = torch.tensor(odd, dtype=dtype)
    odd = torch.cat([odd, -odd])
    once = wide_range(len(odd), dim, dtype=dtype)
    once[torch.arange(len(odd)), torch.arange(len(odd)) * 7 % dim] = odd
    both = wide_range(1, dim, dtype=dtype)
    both[0, 0], both[0, -1] = torch.inf, torch.nan
    return torch.cat([odd[:, None].expand(-1, dim), once, both])
