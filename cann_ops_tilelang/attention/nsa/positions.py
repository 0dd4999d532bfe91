"""Positions within packed sequences, and their rotary embedding. Nothing here reads on the host."""

import torch
from torch import Tensor


def owners(cu_seqlens: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each index: its sequence, its place in it, and whether it lies in one at all.

    An index in none is given the nearest sequence. There must be at least one.
    """
    sequence = torch.searchsorted(cu_seqlens.contiguous(), index, right=True) - 1
    sequence = sequence.clamp(0, cu_seqlens.shape[0] - 2)
    place = index - cu_seqlens[sequence]
    return sequence, place, (place >= 0) & (index < cu_seqlens[sequence + 1])


def count(length: int, like: Tensor) -> Tensor:
    return torch.arange(length, dtype=torch.int32, device=like.device)


def entry_windows(cu_seqlens: Tensor, tokens: int, size: int, stride: int) -> tuple[Tensor, Tensor]:
    """The first token of each compressed row, or -1 if it is unused, and that token's position."""
    sequence, entry, inside = owners(cu_seqlens // stride, count(tokens // stride, cu_seqlens))
    start = cu_seqlens[sequence] + entry * stride
    used = inside & (start + size <= cu_seqlens[sequence + 1])
    return torch.where(used, start, -1), entry * stride


def rotate(positions: Tensor, theta: float | None, *tensors: Tensor) -> list[Tensor]:
    """RoPE on `[rows, heads, D]` tensors, pairing dimension `i` with `i + D / 2`."""
    if theta is None:
        return list(tensors)
    half, dtype = tensors[0].shape[2] // 2, tensors[0].dtype
    # In FP32, an angle would be off by 0.01 at 131,072 tokens.
    exponents = torch.arange(half, dtype=torch.float64, device=positions.device) / -half
    angles = (positions[:, None, None] * theta**exponents).remainder(2 * torch.pi).float()
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    cos, sin = torch.cat((cos, cos), 2), torch.cat((-sin, sin), 2)
    return [x * cos + x.roll(half, 2) * sin for x in tensors]
