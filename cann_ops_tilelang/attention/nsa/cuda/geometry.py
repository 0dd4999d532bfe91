"""Where packed sequences lie, and which keys a position sees."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, search
from cann_ops_tilelang._cuda.tiles import Locate
from cann_ops_tilelang.attention.nsa.contract import FIRST_KEY, FIRST_TOKEN, KEY_COUNT
from cann_ops_tilelang.attention.nsa.cuda.plan import (
    NEAR_TILES,
    TILE,
    BandArguments,
    Blocks,
    UnroutedArguments,
)


class Band(BandArguments):
    def last_token(self, key: Expr) -> Expr:
        return (key << self.stride_bits) + self.size - 1

    def end(self, position: Expr) -> Expr:
        """The key after the last one that a position sees."""
        return T.max(((position + 1 - self.size) >> self.stride_bits) + 1, 0)

    def begin(self, position: Expr) -> Expr:
        return self.end(position - self.window - 1)


class Unrouted(UnroutedArguments):
    def includes(self, blocks: Blocks, tile: Expr, position: Expr) -> Expr:
        nearby = position - tile * blocks.span <= self.reach
        return nearby | (tile < self.first_tiles) | (position < self.first_positions)

    def excludes(self, blocks: Blocks, tile: Expr, position: Expr) -> Expr:
        return ~self.includes(blocks, tile, position)


def is_near(word: Expr, distance: Expr) -> Expr:
    """Whether a token's word of `near` has the tile that begins this far before the token."""
    behind = T.cast(distance // TILE, T.uint32)
    return (behind <= NEAR_TILES) & (T.cast(word, T.uint32) >> (behind & NEAR_TILES) & 1 != 0)


@dataclass(frozen=True)
class Packing:
    """The tokens before and after all of the caller's sequences count as two more, with no keys."""

    table: Buffer
    tokens: Expr
    band: Band
    chunk_start: Expr = None  # if given, tiles cover only the `tokens` from there on

    @property
    def sequences(self) -> Expr:
        return self.table.shape[1] - 1

    def first_token(self, s: Expr) -> Expr:
        return self.table[FIRST_TOKEN, s]

    def tokens_before(self, token: Expr) -> Expr:
        """Of those that tiles cover."""
        if self.chunk_start is None:
            return token
        return T.clamp(token - self.chunk_start, 0, self.tokens)

    def slots(self, tile: int) -> Expr:
        """Enough CTAs to give one to each sequence's every `tile` of tokens."""
        return self.tokens // tile + self.sequences


@dataclass(frozen=True)
class Sequence:
    number: Expr
    first_token: Expr
    end_token: Expr
    origin: Expr  # the token at position 0. With cached keys it lies before `first_token`.
    first_key: Expr
    keys: Expr


@dataclass(frozen=True)
class QueryTile:
    sequence: Sequence
    first_token: Expr
    tokens: Expr  # 0 or less for a CTA that has no tile

    def position(self, token: Expr) -> Expr:
        return self.first_token - self.sequence.origin + token


def locate_keys(first_key: Expr, count: Expr, kv_head: Expr, *outer: Expr) -> Locate:
    return lambda row: ((*outer, first_key + row, kv_head), row < count)


@T.macro
def read_sequence(packing: Packing, s: Expr) -> Sequence:
    first_token, end_token = (
        materialize(packing.first_token(s)),
        materialize(packing.first_token(s + 1)),
    )
    length = materialize(packing.table[KEY_COUNT, s])
    first_key = materialize(packing.table[FIRST_KEY, s] >> packing.band.stride_bits)
    keys = materialize(packing.band.end(length - 1))
    return Sequence(s, first_token, end_token, materialize(end_token - length), first_key, keys)


@T.macro
def find_query_tile(packing: Packing, cta: Expr, tile: int) -> QueryTile:
    """Tiles never straddle sequences. The last ones, which see the most keys, start first."""
    slot = packing.slots(tile) - 1 - cta
    s = search(
        packing.sequences, lambda s: packing.tokens_before(packing.first_token(s)) // tile + s, slot
    )
    sequence = read_sequence(packing, s)
    first = materialize(packing.tokens_before(sequence.first_token) % tile + (slot - s) * tile)
    tokens = materialize(T.min(packing.tokens_before(sequence.end_token) - first, tile))
    start = packing.chunk_start
    return QueryTile(sequence, first if start is None else materialize(start + first), tokens)
