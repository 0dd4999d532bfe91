"""What the kernel is compiled for, and how a call is cut into chunks."""

import enum
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang._sizes import ceil_div, even_share

WORKSPACE_BYTES = 96 * 2**20
# A CTA is one warpgroup. It has one query, and takes its list a tile of this many keys at a time.
THREADS, TILE_KEYS = 128, 64


class Form(NamedTuple):
    heads: int  # with padding
    dim: int
    weights_dtype: str

    @property
    def columns(self) -> int:
        """Of a tile in shared memory, which is at least one panel wide."""
        return max(self.dim, 64)


def form_for(heads: int, dim: int, weights_dtype: str) -> Form:
    return Form(32 if heads <= 32 else 64, dim, weights_dtype)


class KeyGradient(enum.Enum):
    """What a launch does for it. The last two are the steps of `_cuda/fixed_point.py`."""

    NONE = enum.auto()
    FLOATS = enum.auto()
    BOUNDS = enum.auto()
    FIXED_POINT = enum.auto()


class Scratch(NamedTuple):
    """Each part has a row of whole tiles for each query of a chunk."""

    slots: Tensor  # the key of each entry, or -1
    scores: Tensor  # and then their gradient


class Chunks(NamedTuple):
    queries: int  # in each
    workspace: Workspace[Scratch]


@functools.lru_cache(4096)
def chunks_for(tokens: int, entries: int) -> Chunks:
    width = ceil_div(entries, TILE_KEYS) * TILE_KEYS
    queries = even_share(tokens, WORKSPACE_BYTES // (8 * width))
    workspace = Workspace(
        Scratch,
        slots=((queries, width), torch.int32),
        scores=((queries, width), torch.float32),
        limit=WORKSPACE_BYTES,
    )
    return Chunks(queries, workspace)
