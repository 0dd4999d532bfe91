"""What the kernels are compiled for, and how a call is cut up. Shapes decide all of it."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang._sizes import ceil_div, even_share
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, MAX_TOKENS, STATISTICS, Settings

# The rows of one warpgroup's GEMM, and the most keys in one step.
TILE = 64
# A key-major CTA takes at most this many of a list's tokens, and this many of their rows. Pieces
# are longer in the backward pass, where each one ends with atomics.
MAX_PIECE_TOKENS = 1024
_PIECE_ROWS, _BACKWARD_PIECE_ROWS = 1024, 4096
_PIECE_BALANCE = 300  # fitted on Hopper
MAX_CHUNK_TOKENS = 32_768
_SHARE_TOKENS, _MOST_SHARES = 1024, 16
# In a row of `lists`, these words come before the bitmap.
LIST_HEADER = 4
# Of `row_terms`: the numbers for a row, and after the three branches, two of them together.
TERMS, BOTH = 4, BRANCHES
# A word of `near` has a bit for the token's own tile, and for each of this many before it.
NEAR_TILES = 31


class Limits(NamedTuple):
    """They change how a call is cut up. None needs a kernel of its own."""

    workspace_bytes: int = 496 * 2**20
    # Chunks keep this much when the lengths alone use up the workspace.
    least_chunk_bytes: int = 64 * 2**20
    chunk_tokens: int = MAX_CHUNK_TOKENS
    # The layer's backward pass is its peak of memory. This much holds two heads of 8,192 tokens.
    least_layer_bytes: int = 320 * 2**20

    def in_place_of(self, freed_bytes: int) -> Self:
        """For the layer's backward pass. Few sizes occur, as `Workspace` wants."""
        freed = 2 ** freed_bytes.bit_length() // 2
        return self._replace(workspace_bytes=max(self.least_layer_bytes, freed))


class BandArguments(NamedTuple):
    """Key `c` stands for `size` tokens from `c << stride_bits` on.

    A position sees it if the last of them is that position, or at most `window` before it. By
    default, this is causal attention to single tokens.
    """

    size: Any = 1
    stride_bits: Any = 0
    window: Any = MAX_TOKENS

    @classmethod
    def of_entries(cls, settings: Settings) -> Self:
        """That of the compressed branch."""
        return cls(settings.kernel_size, settings.kernel_stride.bit_length() - 1)


class UnroutedArguments(NamedTuple):
    """The listed tiles that no key-major kernel visits. By default there are none."""

    first_tiles: Any = 0  # of a sequence
    reach: Any = -1  # those that begin at most this far before the token
    first_positions: Any = 0  # all that these list


class ChunkArguments(NamedTuple):
    """What a key-major kernel shares with `route`. `routing` describes the tensors."""

    first_head: Any
    first_token: Any
    tokens: Any
    piece_tokens: Any
    head_tiles: Any
    lists: Any
    queue: Any
    routes: Any


class Heads(NamedTuple):
    kv: int
    group: int
    dim: int
    dtype: str

    @property
    def query(self) -> int:
        return self.kv * self.group


class Blocks(NamedTuple):
    """A block is `parts` tiles of `span` keys, so a token lists `slots` tiles."""

    size: int
    topk: int

    @property
    def span(self) -> int:
        return min(self.size, TILE)

    @property
    def parts(self) -> int:
        return self.size // self.span

    @property
    def slots(self) -> int:
        return self.topk * self.parts


class Shape(NamedTuple):
    heads: Heads
    blocks: Blocks
    tokens: int
    key_rows: int
    sequences: int
    cached: bool = False  # otherwise no token's position is higher than its index


class Scratch(NamedTuple):
    whole: Tensor
    lists: Tensor
    sums: Tensor
    queue: Tensor
    routes: Tensor
    partials: Tensor


class Chunking(NamedTuple):
    """The key-major kernels take this many KV heads and tokens at a time."""

    heads: int
    tokens: int
    head_tiles: int  # a bound on the tiles of keys that one head has
    piece_tokens: int
    # `lists`; the partial rows' statistics, or backward the FP32 sums; `queue`; `routes`; the rows.
    workspace: Workspace


def make_chunking(
    shape: Shape, sms: int, limits: Limits, partials: bool, backward: bool, first_token: int = 0
) -> Chunking:
    """With `partials`, each slot of each query gets a partial row. Forward, it always does."""
    heads, slots = shape.heads, shape.blocks.slots
    head_tiles = shape.key_rows // shape.blocks.span + shape.sequences + 1
    term_bytes = backward * 4 * TERMS * shape.tokens * heads.group
    head_bytes = 32 * head_tiles + backward * 8 * shape.key_rows * heads.dim + term_bytes
    partial_bytes = heads.group * (2 * heads.dim + (not backward) * 4 * STATISTICS)
    token_bytes = slots * (5 + partials * partial_bytes) + head_tiles // 8 + 1
    # Every row's statistics lie outside the chunks.
    room = limits.workspace_bytes - 4 * STATISTICS * shape.tokens * heads.query
    most_tokens = max(max(room - head_bytes, limits.least_chunk_bytes) // token_bytes, 1)
    tokens = even_share(shape.tokens - first_token, min(most_tokens, limits.chunk_tokens))
    chunk_heads = even_share(heads.kv, max(room // (head_bytes + tokens * token_bytes), 1))

    entries = chunk_heads * tokens * slots
    piece_tokens = _piece_tokens(entries, heads.group, sms, backward)
    most_pieces = min(chunk_heads * head_tiles, entries) + entries // piece_tokens
    sums = 2, shape.key_rows, chunk_heads, heads.dim
    workspace = Workspace(
        Scratch,
        lists=((chunk_heads * head_tiles + 1, LIST_HEADER + ceil_div(tokens, 32)), torch.int32),
        sums=(sums if backward else (entries, heads.group, STATISTICS), torch.float32),
        queue=((most_pieces, 4), torch.int32),
        routes=((chunk_heads * tokens, slots), torch.int32),
        # A kernel takes no empty tensor.
        partials=(
            (entries if partials else 1, heads.group * heads.dim),
            getattr(torch, heads.dtype),
        ),
        limit=room - chunk_heads * term_bytes,
    )
    return Chunking(chunk_heads, tokens, head_tiles, piece_tokens, workspace)


def _piece_tokens(entries: int, group: int, sms: int, backward: bool) -> int:
    """Forward, there are several pieces for each CTA that the GPU can hold.

    Backward, the time lost at each piece's ends is weighed against that in which the last pieces
    run alone. Their sum is least at a multiple of the root of an SM's rows.
    """
    if backward:
        wanted = math.isqrt(_PIECE_BALANCE * entries * group // sms) // group
    else:
        wanted = entries // (8 * sms)
    most_rows = _BACKWARD_PIECE_ROWS if backward else _PIECE_ROWS
    # `route` needs at least a warp's tokens.
    return min(max(wanted // TILE, 1) * TILE, most_rows // group, MAX_PIECE_TOKENS)


def near_reach(settings: Settings) -> int:
    """A selected tile that begins this near lies within the window, so is one of its tiles."""
    return min(settings.window_size, NEAR_TILES * TILE) if settings.block_size >= TILE else -1


def forward_rows(group: int) -> int:
    """The rows of a query-major CTA that attends to blocks.

    Two warpgroups that share each tile of keys halve the traffic from L2. With large groups, the
    blocks of twice the tokens cost more than that saves.
    """
    return TILE if group > 8 else 2 * TILE


def band_splits(shape: Shape, entries: int, sms: int, limits: Limits) -> int:
    """Into how many shares to cut a sequence's queries, for the gradients of compressed keys.

    There are enough to fill the GPU, and to keep those that CTAs read at one time within L2.
    """
    to_fill = ceil_div(8 * sms, shape.heads.kv * (entries // TILE + shape.sequences))
    for_l2 = shape.tokens // shape.sequences // _SHARE_TOKENS
    room = limits.workspace_bytes // (4 * entries * shape.heads.kv * shape.heads.dim)
    return max(min(max(to_fill, for_l2), room, _MOST_SHARES), 1)
