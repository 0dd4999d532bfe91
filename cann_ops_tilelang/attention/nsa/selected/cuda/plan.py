"""How a call of the selected branch is cut into chunks and work items. Shapes decide all of it."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang._sizes import ceil_div, even_share
from cann_ops_tilelang.attention.nsa.contract import STATISTICS
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS, TILE, Heads

# A work item has at most this many tokens, and this many query rows. The backward pass has longer
# ones, since each of them ends with atomics there.
MAX_ITEM_TOKENS = 1024
_ITEM_ROWS, _BACKWARD_ITEM_ROWS = 1024, 4096
_ITEM_BALANCE = 300  # see `_item_tokens`; fitted on Hopper
MAX_CHUNK_TOKENS = 32_768
# In a row of `lists`, this many words come before the bitmap.
LIST_HEADER = 4
# A word of `near` has a bit for the token's own tile, and for each of this many before it.
NEAR_TILES = 31


class Limits(NamedTuple):
    """They change only how a call is cut up, so other limits need no other kernels."""

    workspace_bytes: int = 496 * 2**20
    # A chunk may take this much even if what grows with the lengths has used up the workspace.
    least_chunk_bytes: int = 64 * 2**20
    chunk_tokens: int = MAX_CHUNK_TOKENS
    # The layer's backward pass is its peak of memory. This much holds two heads of 8,192 tokens.
    least_layer_bytes: int = 320 * 2**20

    def in_place_of(self, freed_bytes: int) -> Self:
        """For the layer's backward pass, whose workspace reuses memory that it has just freed.

        The size is rounded down to a power of two, so that the allocator sees few different sizes.
        """
        freed = 2 ** freed_bytes.bit_length() // 2
        return self._replace(workspace_bytes=max(self.least_layer_bytes, freed))


class UnroutedArguments(NamedTuple):
    """Says which picks are not routed, because another kernel serves them. By default none."""

    first_tiles: Any = 0  # the picks of this many tiles at the start of a sequence
    reach: Any = -1  # those of tiles that begin at most this many tokens before their token
    first_positions: Any = 0  # all picks of this many tokens at the start of a sequence


class Blocks(NamedTuple):
    size: int
    topk: int

    @property
    def tile_keys(self) -> int:
        return min(self.size, TILE)

    @property
    def tiles_per_block(self) -> int:
        return self.size // self.tile_keys

    @property
    def picks(self) -> int:
        """How many tiles a token lists."""
        return self.topk * self.tiles_per_block


class Shape(NamedTuple):
    heads: Heads
    blocks: Blocks
    tokens: int
    key_rows: int
    sequences: int
    cached: bool = False  # otherwise no token's position is higher than its index


class Scratch(NamedTuple):
    """`route.py` describes `lists`, `queue` and `routes`, and `partials.py` the partial rows."""

    whole: Tensor
    lists: Tensor
    partial_statistics: Tensor  # forward only
    grad_kv_accum: Tensor  # backward only: the gradients of K and V, in FP32
    queue: Tensor
    routes: Tensor
    partials: Tensor


class Chunking(NamedTuple):
    """The key-major kernels take a chunk of this many KV heads and tokens at a time."""

    heads: int
    tokens: int
    head_tiles: int  # a bound on the tiles of keys that one head has
    item_tokens: int  # the most tokens in a work item
    workspace: Workspace[Scratch]


def make_chunking(
    shape: Shape, sms: int, limits: Limits, partials: bool, backward: bool, first_token: int = 0
) -> Chunking:
    """The largest even chunks of the tokens from `first_token` on that fit in the workspace.

    With `partials`, each pick of each query gets a partial row. The forward pass always needs them.
    """
    heads, picks = shape.heads, shape.blocks.picks
    head_tiles = shape.key_rows // shape.blocks.tile_keys + shape.sequences + 1
    # A chunk takes `head_bytes` for each KV head, and `token_bytes` for each token of each.
    constant_bytes = backward * 4 * ROW_CONSTANTS * shape.tokens * heads.group
    head_bytes = 32 * head_tiles + backward * 8 * shape.key_rows * heads.dim + constant_bytes
    partial_bytes = heads.group * (2 * heads.dim + (not backward) * 4 * STATISTICS)
    token_bytes = picks * (5 + partials * partial_bytes) + head_tiles // 8 + 1
    # The statistics of all rows count towards the limit, though they are no part of a chunk.
    capacity = limits.workspace_bytes - 4 * STATISTICS * shape.tokens * heads.query
    most_tokens = max(max(capacity - head_bytes, limits.least_chunk_bytes) // token_bytes, 1)
    tokens = even_share(shape.tokens - first_token, min(most_tokens, limits.chunk_tokens))
    chunk_heads = even_share(heads.kv, max(capacity // (head_bytes + tokens * token_bytes), 1))

    chunk_picks = chunk_heads * tokens * picks
    item_tokens = _item_tokens(chunk_picks, heads.group, sms, backward)
    most_items = min(chunk_heads * head_tiles, chunk_picks) + chunk_picks // item_tokens
    statistics = (chunk_picks, heads.group, STATISTICS), torch.float32
    accumulators = (2, shape.key_rows, chunk_heads, heads.dim), torch.float32
    workspace = Workspace(
        Scratch,
        lists=((chunk_heads * head_tiles + 1, LIST_HEADER + ceil_div(tokens, 32)), torch.int32),
        partial_statistics=None if backward else statistics,
        grad_kv_accum=accumulators if backward else None,
        queue=((most_items, 4), torch.int32),
        routes=((chunk_heads * tokens, picks), torch.int32),
        # A kernel takes no empty tensor.
        partials=(
            (chunk_picks if partials else 1, heads.group * heads.dim),
            getattr(torch, heads.dtype),
        ),
        limit=capacity - chunk_heads * constant_bytes,
    )
    return Chunking(chunk_heads, tokens, head_tiles, item_tokens, workspace)


def _item_tokens(chunk_picks: int, group: int, sms: int, backward: bool) -> int:
    """Forward, there should be several work items for each CTA that the GPU can hold.

    Backward, short items lose time at their starts and ends, and long ones leave SMs idle while the
    last of them finish. The sum of the two losses is least when an item's rows are proportional to
    the square root of the rows for each SM.
    """
    if backward:
        wanted = math.isqrt(_ITEM_BALANCE * chunk_picks * group // sms) // group
    else:
        wanted = chunk_picks // (8 * sms)
    most_rows = _BACKWARD_ITEM_ROWS if backward else _ITEM_ROWS
    # This is at least 32, which `route` needs: a warp adds 32 tokens, and queues at most one item.
    return min(max(wanted // TILE, 1) * TILE, most_rows // group, MAX_ITEM_TOKENS)


def forward_rows(group: int) -> int:
    """The rows of a query-major CTA that attends to blocks.

    Two warpgroups that share each tile of keys halve the traffic from L2. With large groups, the
    blocks of twice the tokens cost more than that saves.
    """
    return TILE if group > 8 else 2 * TILE
