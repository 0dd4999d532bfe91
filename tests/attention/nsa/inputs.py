"""Seeded inputs, and the few kernel builds that the tests share."""

import itertools
from typing import NamedTuple

import pytest
import torch

from tests.attention.nsa.oracle import spans
from tests.levels import up_to_level

# The CPU has one way to do them all.
SCHEDULES = ("nsa", *(pytest.param(name, marks=pytest.mark.cuda) for name in ("fsa", "auto")))
RAGGED = (1, 0, 70, 31, 333, 64, 0)


class Build(NamedTuple):
    """What kernels are compiled for."""

    group: int = 4
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    block_size: int = 64
    topk: int = 16
    kv_heads: int = 8

    def __str__(self):
        return "-".join(str(field).removeprefix("torch.") for field in self)


DEFAULT = Build()
SMALL = Build(7, 64, torch.float16, 32, 5, kv_heads=2)
BUILDS = up_to_level(
    [DEFAULT, SMALL],
    [Build(1, 128, torch.float16, 128, 3, 3), Build(20, 64, torch.bfloat16, 64, 4, 1)],
    [
        Build(16, kv_heads=4),
        Build(32, 128, torch.bfloat16, 64, 1, 1),
        Build(3, 64, torch.bfloat16, 32, 64, 2),
    ],
)


def offsets(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def normal(*shape, like, seed):
    dtype, device = like
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def qkv(build, tokens, device, keys=None, seed=0):
    like, keys = (build.dtype, device), tokens if keys is None else keys
    return [
        normal(tokens, build.kv_heads * build.group, build.dim, like=like, seed=seed),
        normal(keys, build.kv_heads, build.dim, like=like, seed=seed + 1),
        normal(keys, build.kv_heads, build.dim, like=like, seed=seed + 2),
    ]


def random_blocks(build, tokens, cu_seqlens, cu_seqlens_k=None, seed=0):
    """Distinct visible blocks and -1s, in any order."""
    rng = torch.Generator().manual_seed(seed)
    listed = torch.full((build.kv_heads, tokens, build.topk), -1, dtype=torch.int32)
    for rows, keys, position in spans(cu_seqlens, cu_seqlens_k):
        blocks = max((keys.stop - keys.start) // build.block_size + 1, build.topk)
        future = torch.arange(blocks) > position.cpu() // build.block_size
        priority = torch.rand(build.kv_heads, len(position), blocks, generator=rng) - 1.0 * future
        best, block = priority.topk(build.topk)
        order = torch.rand(block.shape, generator=rng).argsort(2)
        listed[:, rows] = block.masked_fill(best < 0, -1).gather(2, order)
    return listed.to(cu_seqlens.device)


# For each build: kernel size and stride, initial and local blocks, and the window.
_VARIED = [(32, 16, 1, 2, 512), (12, 4, 1, 1, 37), (128, 128, 0, 0, 0), (128, 8, 2, 1, 64)]
_VARIED += [(32, 16, 1, 2, 512), (64, 32, 0, 1, 2**24), (128, 4, 3, 30, 1)]


def settings_of(build):
    names = "kernel_size", "kernel_stride", "init_blocks", "local_blocks", "window_size"
    varied = dict(zip(names, _VARIED[BUILDS.index(build)], strict=True))
    return varied | {"block_size": build.block_size, "topk": build.topk}


OPTIONS = settings_of(SMALL)
KERNEL = {name: OPTIONS[name] for name in ("kernel_size", "kernel_stride")}


def make_inputs(build, tokens, device, keys=None):
    q, k, v = qkv(build, tokens, device, keys)
    _, *entries = qkv(build, 0, device, len(k) // settings_of(build)["kernel_stride"], seed=5)
    return [q, k, v, *entries, normal(*q.shape[:2], 3, like=(build.dtype, device), seed=9)]
