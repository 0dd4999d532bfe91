"""Where packed sequences lie, and which keys a position sees.

Every bound is clamped to its tensor, so no `cu_seqlens` can lead a kernel outside one.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, pinned, search
from cann_ops_tilelang._cuda.tiles import Locate
from cann_ops_tilelang.attention.nsa.contract import MAX_TOKENS


@dataclass(frozen=True)
class Band:
    """Key `c` stands for `size` tokens from `c << stride_bits` on.

    A position sees it if the last of them is that position, or at most `window` before it. By
    default, this is causal attention to single tokens.
    """

    size: Expr = 1
    stride_bits: Expr = 0
    window: Expr = MAX_TOKENS

    def last_token(self, key: Expr) -> Expr:
        return (key << self.stride_bits) + self.size - 1

    def end(self, position: Expr) -> Expr:
        """The key after the last one that a position sees."""
        return T.max(((position + 1 - self.size) >> self.stride_bits) + 1, 0)

    def begin(self, position: Expr) -> Expr:
        return self.end(position - self.window - 1)


@dataclass(frozen=True)
class Packing:
    """Sequence `s` is entry `s - 1` of `cu_seqlens`.

    The tokens before and after them all count as two more sequences, which have no keys.
    """

    cu_seqlens: Buffer
    cu_seqlens_k: Buffer
    key_ends: Buffer  # ends with one entry for each sequence, so `cu_seqlens_k` itself will do
    tokens: Expr
    key_rows: Expr
    band: Band

    @property
    def sequences(self) -> Expr:
        return self.cu_seqlens.shape[0] + 1

    def first_token(self, s: Expr) -> Expr:
        last = self.cu_seqlens.shape[0] - 1
        listed = T.clamp(self.cu_seqlens[T.clamp(s - 1, 0, last)], 0, self.tokens)
        return T.Select(s == 0, 0, T.Select(s == self.sequences, self.tokens, listed))

    def slots(self, tile: int) -> Expr:
        """Enough CTAs to give one to each sequence's every `tile` of tokens."""
        return self.tokens // tile + self.sequences


@dataclass(frozen=True)
class Sequence:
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
    first_token, end_token = pinned(packing.first_token(s)), pinned(packing.first_token(s + 1))
    start, length = T.alloc_var(T.int32), T.alloc_var(T.int32)
    start = 0
    length = 0
    if (s > 0) & (s < packing.sequences - 1):
        end = packing.key_ends[packing.key_ends.shape[0] - (packing.sequences - 1) + s]
        start = T.clamp(packing.cu_seqlens_k[s - 1], 0, MAX_TOKENS)
        length = T.clamp(end, start, MAX_TOKENS) - start
    first_key = pinned(T.min(start >> packing.band.stride_bits, packing.key_rows))
    keys = pinned(T.min(packing.band.end(length - 1), packing.key_rows - first_key))
    return Sequence(first_token, end_token, pinned(end_token - length), first_key, keys)


@T.macro
def find_query_tile(packing: Packing, cta: Expr, tile: int) -> QueryTile:
    """Tiles never straddle sequences. The last ones, which see the most keys, start first."""
    slot = packing.slots(tile) - 1 - cta
    s = search(packing.sequences, lambda s: packing.first_token(s) // tile + s, slot)
    sequence = read_sequence(packing, s)
    first_token = pinned(sequence.first_token % tile + (slot - s) * tile)
    return QueryTile(sequence, first_token, pinned(T.min(sequence.end_token - first_token, tile)))
