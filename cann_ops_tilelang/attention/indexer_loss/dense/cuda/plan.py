"""The sizes of the tiles, and how a call is cut into chunks that fit the workspace."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang._sizes import ceil_div

GROUP_ROWS, TILE_KEYS = 64, 128
# Two warpgroups. A CTA also looks a row group up with one thread for each.
THREADS = MAX_GROUPS = 256

# The lines of the table of row groups, and the entries of `state`. `groups.py` explains them.
TABLE_LINES, STATE_ENTRIES = 5, 96

# A *strip* is one query's part of a tile. Its masses, scores and their gradients take 1,280 bytes,
# so these take 220 MiB. That is one row at the most keys, and 64 rows at up to 360,448.
MAX_STRIPS = 180_224
_LIMIT = 240 * 2**20


class Scratch(NamedTuple):
    masses: Tensor
    scores: Tensor
    grad_scores: Tensor
    shifts: Tensor  # -log2 of each teacher head's denominator
    weights: Tensor
    row_losses: Tensor
    table: Tensor
    state: Tensor
    turns: Tensor  # for each tile of keys, how many row groups have added to its gradient


class Plan(NamedTuple):
    chunk_rows: int
    min_height: int  # so many rows fit the workspace, whatever their windows
    workspace: Workspace[Scratch]


@functools.lru_cache(256)
def plan_for(tokens: int, keys: int, heads: int, teacher_heads: int) -> Plan:
    key_tiles = ceil_div(keys, TILE_KEYS)
    strips = min(ceil_div(tokens, GROUP_ROWS) * GROUP_ROWS * key_tiles, MAX_STRIPS)
    min_height = min(strips // key_tiles, GROUP_ROWS)
    groups = min(ceil_div(tokens, min_height), MAX_GROUPS)
    workspace = Workspace(
        Scratch,
        limit=_LIMIT,
        masses=((strips, TILE_KEYS), torch.float32),
        scores=((strips, TILE_KEYS), torch.float32),
        grad_scores=((strips, TILE_KEYS), torch.bfloat16),
        shifts=((groups, teacher_heads, GROUP_ROWS), torch.float32),
        weights=((groups, heads, GROUP_ROWS), torch.float32),
        row_losses=((groups * min_height,), torch.float32),
        table=((TABLE_LINES, MAX_GROUPS), torch.int32),
        state=((STATE_ENTRIES,), torch.int32),
        turns=((key_tiles,), torch.int32),
    )
    return Plan(groups * min_height, min_height, workspace)
