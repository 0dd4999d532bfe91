"""The ops behind `compress` and RoPE, in plain PyTorch. It is also the CPU back end."""

import itertools

import torch
from torch import Tensor

from cann_ops_tilelang.attention.nsa.contract import FIRST_TOKEN, new_table
from cann_ops_tilelang.attention.nsa.reference import list_sequences


def nsa_unfold(windows: Tensor, x: Tensor, starts: Tensor, size: int, _stride: int) -> None:
    used, tokens = _window_tokens(starts, size, len(x))
    windows.zero_()[used] = x[tokens].transpose(1, 2)


def nsa_fold(x: Tensor, windows: Tensor, starts: Tensor, tokens: int, _stride: int) -> None:
    used, sources = _window_tokens(starts, windows.shape[2], tokens)
    rows = windows[used].transpose(1, 2).flatten(0, 1).float()
    x.copy_(rows.new_zeros(x.shape).index_add_(0, sources.flatten(), rows))


def _window_tokens(starts: Tensor, size: int, tokens: int) -> tuple[Tensor, Tensor]:
    used = (starts >= 0) & (starts <= tokens - size)
    return used, starts[used, None] + torch.arange(size)


def nsa_locate(locations: Tensor, cu_seqlens: Tensor, tokens: int, size: int, stride: int) -> None:
    sequences = new_table(cu_seqlens)
    list_sequences(sequences, tokens, tokens, cu_seqlens)
    locations.zero_()
    token_positions, starts, entry_positions = locations.split([tokens, *[tokens // stride] * 2])
    starts.fill_(-1)
    for first, end in itertools.pairwise(sequences[FIRST_TOKEN, 1:-1].tolist()):
        positions = torch.arange(end - first)
        token_positions[first:end] = positions
        entries = positions[: max(end - first - size + 1, 0) : stride]
        rows = slice(first // stride, first // stride + len(entries))
        starts[rows], entry_positions[rows] = first + entries, entries


def nsa_rotate(out: Tensor, x: Tensor, positions: Tensor, theta: float, backwards: bool) -> None:
    half = x.shape[2] // 2
    angles = positions[:, None, None] * theta ** -(torch.arange(half, dtype=torch.float64) / half)
    cos, sin = angles.cos().float(), angles.sin().float() * (-1 if backwards else 1)
    low, high = x.split(half, 2)
    out.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), 2))
