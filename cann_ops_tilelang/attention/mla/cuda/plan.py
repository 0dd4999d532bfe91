"""The kernels' shapes, and how a call's work is divided."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import HOPPER, is_data_centre
from cann_ops_tilelang._cuda.workspace import Workspace, bytes_of
from cann_ops_tilelang._sizes import ceil_div, even_share
from cann_ops_tilelang.attention.mla.cuda.few_heads import shape as few_heads
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM
from cann_ops_tilelang.attention.mla.splitting import best_splits

# The limit on the backward pass's workspace. The forward pass needs no limit to stay below it,
# because it splits lists only when there are few.
WORKSPACE_BYTES = 128 * 2**20
# A call of up to this many queries is taken for a decoding step, in which no two read the same key.
_DECODING_QUERIES = 256
# Smaller groups may take this share of the SMs. The combine kernel is launched early, and all its
# CTAs then crowd onto the others: with only four left, a step took 3.7 us longer on an H200.
_MOST_BUSY = 2 / 3
# The most CTAs that a grid can have on its second axis.
_MAX_GRID = 2**16 - 1


def group_heads(heads: int, arch: str) -> int:
    """The size of a *group*: the heads of a query that share one reading of its keys.

    On Hopper, WGMMA on 64 rows is faster than `mma.sync` on 32, even when half of them are empty.
    """
    if heads <= 16 or not is_data_centre(arch):
        return 16
    return 64 if arch == HOPPER else 32


def has_few_heads(heads: int, arch: str) -> bool:
    """Whether the forward pass is that of `few_heads/`. No other GPU has been timed with it."""
    return heads <= 16 and arch == HOPPER


def forward_heads(heads: int, arch: str) -> int:
    """`group_heads` for the forward pass, which has a smaller group too."""
    return 8 if heads <= 8 and has_few_heads(heads, arch) else group_heads(heads, arch)


class Shape(NamedTuple):
    """The sizes of a CTA, which streams tiles of keys past a group of heads."""

    heads: int  # in a group
    keys: int  # in a tile
    stages: int  # tiles in shared memory

    @property
    def uses_wgmma(self) -> bool:
        return self.heads == 64

    @property
    def head_blocks(self) -> int:
        """A warp has 16 heads. Warps with the same heads divide the keys or the columns."""
        return self.heads // 16


def forward_shape(group_heads: int, arch: str) -> Shape:
    if has_few_heads(group_heads, arch):
        return Shape(group_heads, few_heads.KEYS, few_heads.STAGES)
    keys = 64 if arch == HOPPER else 32
    return Shape(group_heads, keys, stages=3 if is_data_centre(arch) else 2)


def backward_shape(group_heads: int, arch: str) -> Shape:
    return Shape(group_heads, keys=32, stages=2 if is_data_centre(arch) else 1)


class ForwardScratch(NamedTuple):
    """What each split leaves for the combine kernel, with a row for each head of each query."""

    partial_out: Tensor  # not normalised
    partial_stats: Tensor  # the softmax's maximum and sum


class Forward(NamedTuple):
    group_heads: int  # which may be fewer than the kernel has rows for
    groups: int
    first_tiles: int  # of the first list
    tiles: int  # of both
    splits: int
    ctas: int
    read_once: bool  # whether L2 should evict the keys first
    workspace: Workspace[ForwardScratch]


@functools.lru_cache(4096)
def forward(
    tokens: int, heads: int, entries: int, extra_entries: int, arch: str, sms: int
) -> Forward:
    """`entries` and `extra_entries` are the lengths of each query's two lists."""
    shape = forward_shape(forward_heads(heads, arch), arch)
    first_tiles = ceil_div(entries, shape.keys)
    tiles = first_tiles + ceil_div(extra_entries, shape.keys)
    size = shape.heads
    if has_few_heads(heads, arch):
        splits = few_heads.best_splits(tokens, tiles, size, sms)
        groups, ctas = 1, tokens * splits
    else:
        splits = best_splits(tokens * ceil_div(heads, size), tiles, sms)
        # SMs that are still idle take some of the heads, which shortens each CTA's copies of them.
        while size > 16 and tokens * ceil_div(heads, size // 2) * splits <= _MOST_BUSY * sms:
            size //= 2
        groups = ceil_div(heads, size)
        ctas = min(tokens * groups * splits, sms)
    # Without splits the kernel does not touch the scratch, but still takes it as arguments.
    rows = tokens * heads if splits > 1 else 1
    workspace = Workspace(
        ForwardScratch,
        partial_out=((rows, splits, LATENT_DIM), torch.float32),
        partial_stats=((rows, splits, 2), torch.float32),
    )
    read_once = tokens <= _DECODING_QUERIES
    return Forward(size, groups, first_tiles, tiles, splits, ctas, read_once, workspace)


class BackwardScratch(NamedTuple):
    """Each part has a row for each query of a chunk."""

    ordered: Tensor  # the slots of its list, in ascending order
    lengths: Tensor  # how many of those are valid
    deltas: Tensor  # `out . grad_out`, for each head


class Backward(NamedTuple):
    chunk: int  # the queries of one launch
    workspace: Workspace[BackwardScratch]


@functools.lru_cache(4096)
def backward(tokens: int, heads: int, entries: int) -> Backward:
    query_bytes = bytes_of(((entries,), torch.int32), ((), torch.int32), ((heads,), torch.float32))
    chunk = even_share(tokens, min(WORKSPACE_BYTES // query_bytes, _MAX_GRID))
    workspace = Workspace(
        BackwardScratch,
        ordered=((chunk, entries), torch.int32),
        lengths=((chunk,), torch.int32),
        deltas=((chunk, heads), torch.float32),
        limit=WORKSPACE_BYTES,
    )
    return Backward(chunk, workspace)
