"""What both passes do with a tile: find its tokens, load them, and take each column's softmax."""

import math
from dataclasses import dataclass

import tilelang.language as T
import torch

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, search
from cann_ops_tilelang._cuda.vectors import load_floats
from cann_ops_tilelang.attention.compressor.form import Form

from .plan import Tile, tile_of

# Where a maximum starts. With -inf, a thread whose logits are all -inf would get NaN.
_LOWEST = torch.finfo(torch.float32).min
_MAX, _SUM, _POOLED = range(3)


@dataclass(frozen=True)
class Share:
    """A thread's share of its tile. Past the entry's edge, it repeats the last columns."""

    form: Form
    split: Expr
    lane: Expr
    wanted_column: Expr

    @classmethod
    def of(cls, form: Form, tile_number: Expr) -> "Share":
        tile, thread = tile_of(form), T.get_thread_binding()
        lane = thread % tile.lanes
        column = (tile_number * tile.lanes + lane) * tile.vector
        return cls(form, thread // tile.lanes, lane, column)

    @property
    def tile(self) -> Tile:
        return tile_of(self.form)

    @property
    def has_columns(self) -> Expr:
        return self.wanted_column < self.form.dim

    @property
    def column(self) -> Expr:
        """The first of the thread's, in the entry."""
        vector = self.tile.vector
        return T.min(self.wanted_column // vector, self.form.dim // vector - 1) * vector

    def has_term(self, row: Expr) -> Expr:
        return self.split * self.tile.rows + row < self.form.terms

    def term(self, row: Expr) -> Expr:
        return T.min(self.split * self.tile.rows + row, self.form.terms - 1)

    def place(self, row: Expr) -> Expr:
        """That of a term's token in its group."""
        return self.term(row) % self.form.ratio

    def token_column(self, row: Expr) -> Expr:
        return self.term(row) // self.form.ratio * self.form.dim + self.column


@dataclass(frozen=True)
class Window:
    """The tokens of a thread's terms. With overlap, a sequence's first entry lacks some."""

    share: Share
    first_token: Expr
    missing: Expr  # so many of them lie before the sequence

    def has(self, row: Expr) -> Expr:
        if not self.share.form.overlap:
            return self.share.has_term(row)
        return self.share.has_term(row) & (row >= self.missing)

    def token(self, row: Expr) -> Expr:
        return self.first_token + row


@dataclass(frozen=True)
class Pooled:
    """A term's probability is `weights[row, i] * scale[i]`."""

    terms: Buffer
    weights: Buffer
    scale: Buffer
    entry: Buffer


@T.macro
def find_window(share: Share, offsets: Buffer, cu_entries: Buffer, entry: Expr) -> Window:
    form = share.form
    sequence = search(offsets.shape[0] - 1, lambda s: cu_entries[s], entry)
    group = entry - cu_entries[sequence] - int(form.overlap)
    position = materialize(group * form.ratio + share.split * share.tile.rows)
    return Window(share, materialize(T.cast(offsets[sequence] + position, T.int64)), -position)


@T.macro
def pool(window: Window, values: Buffer, gates: Buffer, bias: Buffer) -> Pooled:
    """The whole CTA must call this."""
    share, tile = window.share, window.share.tile
    stored_values, stored_gates = _load(window, values, 0), _load(window, gates, -math.inf)
    T.sync_warp()  # or ptxas saves registers by loading the values only after the softmax
    terms = T.alloc_local((tile.rows, tile.vector), T.float32)
    weights = T.alloc_local((tile.rows, tile.vector), T.float32)
    for row in T.unroll(tile.rows):
        for i in T.unroll(tile.vector):
            terms[row, i] = stored_values[row, i]
            weights[row, i] = stored_gates[row, i]
        if share.form.has_bias:
            shift = load_floats(bias, (share.place(row),), share.token_column(row), tile.vector)
            for i in T.unroll(tile.vector):
                weights[row, i] += shift[i]

    sums = T.alloc_local((3, tile.vector), T.float32)
    for i in T.unroll(tile.vector):
        sums[_MAX, i] = _LOWEST
        sums[_SUM, i] = 0
        sums[_POOLED, i] = 0
        for row in T.unroll(tile.rows):
            sums[_MAX, i] = T.max(sums[_MAX, i], weights[row, i])
        for row in T.unroll(tile.rows):
            weights[row, i] = _exp(weights[row, i] - sums[_MAX, i])
            sums[_SUM, i] += weights[row, i]
            sums[_POOLED, i] += weights[row, i] * terms[row, i]

    scale, entry = (
        T.alloc_local((tile.vector,), T.float32),
        T.alloc_local((tile.vector,), T.float32),
    )
    whole = _combine(share, sums) if tile.splits > 1 else sums
    for i in T.unroll(tile.vector):
        scale[i] = 1 / whole[_SUM, i]
        entry[i] = whole[_POOLED, i] * scale[i]
        if tile.splits > 1:
            scale[i] *= _exp(sums[_MAX, i] - whole[_MAX, i])
    return Pooled(terms, weights, scale, entry)


@T.macro
def _load(window: Window, source: Buffer, missing: float) -> Buffer:
    """Unconverted. If anything under the `if` used its load, the next row's would wait for it."""
    share, tile = window.share, window.share.tile
    stored = T.alloc_local((tile.rows, tile.vector), source.dtype)
    for row in T.unroll(tile.rows):
        for i in T.vectorized(tile.vector):
            stored[row, i] = missing
        if window.has(row):
            for i in T.vectorized(tile.vector):
                stored[row, i] = source[window.token(row), share.token_column(row) + i]
    return stored


@T.macro
def _combine(share: Share, sums: Buffer) -> Buffer:
    """The sums over all splits, as split-KV attention combines them. A thread takes a column.

    Each of the two barriers also keeps the other buffer from being rewritten too early.
    """
    tile = share.tile
    by_split = T.alloc_shared((3, tile.splits, tile.columns), T.float32)
    combined = T.alloc_shared((3, tile.columns), T.float32)
    for kind in T.unroll(3):
        for i in T.vectorized(tile.vector):
            by_split[kind, share.split, share.lane * tile.vector + i] = sums[kind, i]
    T.sync_threads()

    own = T.alloc_local((3,), T.float32)
    for first in T.unroll(0, tile.columns, tile.threads):
        column = first + T.get_thread_binding()
        if column < tile.columns:
            own[_MAX] = _LOWEST
            own[_SUM] = 0
            own[_POOLED] = 0
            for split in T.unroll(tile.splits):
                own[_MAX] = T.max(own[_MAX], by_split[_MAX, split, column])
            for split in T.unroll(tile.splits):
                rescale = materialize(_exp(by_split[_MAX, split, column] - own[_MAX]))
                own[_SUM] += rescale * by_split[_SUM, split, column]
                own[_POOLED] += rescale * by_split[_POOLED, split, column]
            for kind in T.unroll(3):
                combined[kind, column] = own[kind]
    T.sync_threads()

    whole = T.alloc_local((3, tile.vector), T.float32)
    for kind in T.unroll(3):
        for i in T.vectorized(tile.vector):
            whole[kind, i] = combined[kind, share.lane * tile.vector + i]
    return whole


def _exp(x: Expr) -> Expr:
    return T.exp2(x * LOG2_E)
