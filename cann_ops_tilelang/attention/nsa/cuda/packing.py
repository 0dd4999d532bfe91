"""How a kernel finds its sequence, and its tile of queries, in the table of sequences."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, search
from cann_ops_tilelang._cuda.tiles import Locate
from cann_ops_tilelang.attention.nsa.contract import FIRST_KEY, FIRST_TOKEN, KEY_COUNT
from cann_ops_tilelang.attention.nsa.cuda.band import Band


@dataclass(frozen=True)
class Packing:
    """The table of sequences, with the band that says how many keys a sequence has.

    The tokens before and after all of the caller's sequences count as two more, with no keys.
    """

    table: Buffer
    tokens: Expr
    band: Band
    chunk_start: Expr = None  # if given, tiles cover only the `tokens` from this one on

    @property
    def sequences(self) -> Expr:
        return self.table.shape[1] - 1

    def first_token(self, s: Expr) -> Expr:
        return self.table[FIRST_TOKEN, s]

    def tokens_before(self, token: Expr) -> Expr:
        """How many of the tokens that tiles cover lie before this one."""
        if self.chunk_start is None:
            return token
        return T.clamp(token - self.chunk_start, 0, self.tokens)

    def max_tiles(self, tile: int) -> Expr:
        """A bound on the number of tiles, if each sequence is cut into tiles of `tile` tokens."""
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
    """Where a tile's rows lie in K or V. `outer` indexes any axes before that of the keys."""
    return lambda row: ((*outer, first_key + row, kv_head), row < count)


@T.macro
def read_sequence(packing: Packing, s: Expr) -> Sequence:
    first_token, end_token = (materialize(packing.first_token(s + i)) for i in (0, 1))
    length = materialize(packing.table[KEY_COUNT, s])
    first_key = materialize(packing.table[FIRST_KEY, s] >> packing.band.stride_bits)
    keys = materialize(packing.band.end(length - 1))
    return Sequence(s, first_token, end_token, materialize(end_token - length), first_key, keys)


@T.macro
def find_query_tile(packing: Packing, cta: Expr, tile: int) -> QueryTile:
    """The tile of a CTA. A tile never holds tokens of two sequences.

    The tiles of sequence `s` are numbered from `first_token // tile + s` on, which leaves gaps but
    needs no prefix sum. The last tiles see the most keys, so they go to the first CTAs.
    """
    number = packing.max_tiles(tile) - 1 - cta
    s = search(
        packing.sequences,
        lambda s: packing.tokens_before(packing.first_token(s)) // tile + s,
        number,
    )
    sequence = read_sequence(packing, s)
    first = materialize(packing.tokens_before(sequence.first_token) % tile + (number - s) * tile)
    tokens = materialize(T.min(packing.tokens_before(sequence.end_token) - first, tile))
    start = packing.chunk_start
    return QueryTile(sequence, first if start is None else materialize(start + first), tokens)
