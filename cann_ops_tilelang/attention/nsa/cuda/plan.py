"""What the kernels are compiled for, and how a call is cut up. Shapes decide all of it."""

import functools
from typing import NamedTuple

from cann_ops_tilelang._sizes import ceil_div, even_share

# The rows of one warpgroup's GEMM, and the most keys in one step.
TILE = 64
# A key-major CTA takes at most this many of a list's tokens, and this many of their rows. Pieces
# are longer in the backward pass, where each one ends with atomics.
MAX_PIECE_TOKENS = 1024
_PIECE_ROWS, _BACKWARD_PIECE_ROWS = 1024, 4096
MAX_CHUNK_TOKENS = 32_768
# In a row of `lists`, these words come before the bitmap.
LIST_HEADER = 4

WORKSPACE_BYTES = 496 * 2**20
# Chunks keep this much when the lengths alone use up the workspace.
_LEAST_CHUNK_BYTES = 64 * 2**20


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


class Chunking(NamedTuple):
    """The key-major kernels take this many KV heads and tokens at a time."""

    heads: int
    tokens: int
    head_tiles: int  # a bound on the tiles of keys that one head has
    piece_tokens: int
    pieces: int  # a bound
    partial_slots: int  # at least 1, as a kernel takes no empty tensor

    @property
    def list_words(self) -> int:
        return LIST_HEADER + ceil_div(self.tokens, 32)


@functools.lru_cache(maxsize=256)
def make_chunking(shape: Shape, sms: int, *, partials: bool, sums: bool) -> Chunking:
    """With `partials` for each slot of each query, and FP32 `sums` for each key, if asked."""
    heads, slots = shape.heads, shape.blocks.slots
    head_tiles = shape.key_rows // shape.blocks.span + shape.sequences + 1
    row_statistics = 8 * shape.tokens * heads.query
    head_bytes = 32 * head_tiles + sums * 8 * shape.key_rows * heads.dim
    token_bytes = slots * (5 + partials * heads.group * (2 * heads.dim + 4)) + head_tiles // 8 + 1
    room = WORKSPACE_BYTES - row_statistics
    most_tokens = max(max(room - head_bytes, _LEAST_CHUNK_BYTES) // token_bytes, 1)
    tokens = even_share(shape.tokens, min(most_tokens, MAX_CHUNK_TOKENS))
    chunk_heads = even_share(heads.kv, max(room // (head_bytes + tokens * token_bytes), 1))

    entries = chunk_heads * tokens * slots
    # Several pieces for each CTA that the GPU can hold. `route` needs at least a warp's tokens.
    wanted = max(entries // (8 * sms) // TILE * TILE, TILE)
    rows = _BACKWARD_PIECE_ROWS if sums else _PIECE_ROWS
    piece_tokens = min(wanted, rows // heads.group, MAX_PIECE_TOKENS)
    pieces = min(chunk_heads * head_tiles, entries) + entries // piece_tokens
    partial_slots = entries if partials else 1
    return Chunking(chunk_heads, tokens, head_tiles, piece_tokens, pieces, partial_slots)


def forward_rows(group: int) -> int:
    """The rows of a query-major CTA that attends to blocks.

    Two warpgroups that share each tile of keys halve the traffic from L2. With large groups, the
    blocks of twice the tokens cost more than that saves.
    """
    return TILE if group > 8 else 2 * TILE


def band_splits(shape: Shape, entries: int, sms: int) -> int:
    """Into how many shares to cut the queries of each tile of compressed keys, to fill the GPU."""
    return min(ceil_div(8 * sms, shape.heads.kv * (entries // TILE + shape.sequences)), 16)
