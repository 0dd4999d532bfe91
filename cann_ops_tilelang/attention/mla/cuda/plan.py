"""The kernels' shapes, and how a call's work is divided."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import HOPPER, is_data_centre
from cann_ops_tilelang._cuda.workspace import Workspace, bytes_of
from cann_ops_tilelang._sizes import ceil_div, even_share
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM
from cann_ops_tilelang.attention.mla.splitting import best_splits

# Of the backward pass. The forward one stays below it, as only few lists are split.
WORKSPACE_BYTES = 128 * 2**20
# Up to so many queries are taken for a decoding step, in which no two read the same key.
_DECODING_QUERIES = 256
# CTAs on the second axis of a grid.
_MAX_GRID = 2**16 - 1


def head_group(heads: int, arch: str) -> int:
    """The heads that share one reading of a list.

    On Hopper, WGMMA on 64 rows is faster than `mma.sync` on 32, even when half of them are empty.
    """
    if heads <= 16 or not is_data_centre(arch):
        return 16
    return 64 if arch == HOPPER else 32


class Shape(NamedTuple):
    """Of a CTA that streams tiles of keys past a group of heads."""

    heads: int
    keys: int
    stages: int

    @property
    def uses_wgmma(self) -> bool:
        return self.heads == 64

    @property
    def head_blocks(self) -> int:
        """A warp has 16 heads. Warps with the same heads divide the keys or the columns."""
        return self.heads // 16


def forward_shape(group: int, arch: str) -> Shape:
    return Shape(group, 64 if arch == HOPPER else 32, 3 if is_data_centre(arch) else 2)


def backward_shape(group: int, arch: str) -> Shape:
    return Shape(group, 32, 2 if is_data_centre(arch) else 1)


class ForwardScratch(NamedTuple):
    partials: Tensor
    states: Tensor


class Forward(NamedTuple):
    """An *item* is a query, a group of heads, and every `splits`-th tile of the query's list."""

    splits: int
    ctas: int
    read_once: bool
    workspace: Workspace


@functools.lru_cache(4096)
def forward(tokens: int, heads: int, picks: int, arch: str, sms: int) -> Forward:
    shape = forward_shape(head_group(heads, arch), arch)
    lists, tiles = tokens * ceil_div(heads, shape.heads), ceil_div(picks, shape.keys)
    splits = best_splits(lists, tiles, sms)
    # Unsplit, the kernel is still handed the parts.
    rows = tokens * heads if splits > 1 else 1
    workspace = Workspace(
        ForwardScratch,
        partials=((rows, splits, LATENT_DIM), torch.float32),
        states=((rows, splits, 2), torch.float32),
    )
    return Forward(splits, min(lists * splits, sms), tokens <= _DECODING_QUERIES, workspace)


class BackwardScratch(NamedTuple):
    ordered: Tensor
    lengths: Tensor
    deltas: Tensor


class Backward(NamedTuple):
    chunk: int  # of queries
    workspace: Workspace


@functools.lru_cache(4096)
def backward(tokens: int, heads: int, picks: int) -> Backward:
    # For each query: its ordered slots, their number, and each head's delta.
    parts = ((picks,), torch.int32), ((), torch.int32), ((heads,), torch.float32)
    chunk = even_share(tokens, min(WORKSPACE_BYTES // bytes_of(*parts), _MAX_GRID))
    ordered, lengths, deltas = (((chunk, *shape), dtype) for shape, dtype in parts)
    workspace = Workspace(
        BackwardScratch, ordered=ordered, lengths=lengths, deltas=deltas, limit=WORKSPACE_BYTES
    )
    return Backward(chunk, workspace)
