"""A row lies in the registers of a few neighbouring lanes, as vectors that they take in turn."""

import math
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, sum_over_lanes
from cann_ops_tilelang._cuda.vectors import load_floats, store_floats
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.layouts import ALIGNMENT
from cann_ops_tilelang.attention.norm_rope.form import Form

THREADS = 128
_LINE_LANES = 8  # so many vectors fill a line of the cache


@dataclass(frozen=True)
class Layout:
    """How lanes share the columns from `first` on. No vector is only partly rotated."""

    form: Form
    first: int = 0

    @property
    def vector(self) -> int:
        most = ALIGNMENT // T.dtype(self.form.dtype).bytes
        return math.gcd(most, self.form.dim, self.form.rope_dim)

    @property
    def vectors(self) -> int:
        return (self.form.dim - self.first) // self.vector

    @property
    def lanes(self) -> int:
        """Each has two vectors if it can: with one, too few loads are in flight to fill HBM."""
        wanted = max(ceil_div(self.vectors, 2), min(self.vectors, _LINE_LANES))
        return min(2 ** (wanted - 1).bit_length(), 32)

    @property
    def turns(self) -> int:
        return ceil_div(self.vectors, self.lanes)

    def ctas(self, x: Buffer) -> Expr:
        return T.ceildiv(x.shape[0] * x.shape[1], THREADS // self.lanes)

    def column(self, turn: Expr) -> Expr:
        return self.first + (turn * self.lanes + T.get_thread_binding() % self.lanes) * self.vector


@dataclass(frozen=True)
class Row:
    layout: Layout
    token: Expr
    head: Expr
    exists: Expr  # the lanes past the last row hold zeros, and still take part in the shuffles

    @property
    def index(self) -> tuple[Expr, Expr]:
        return T.cast(self.token, T.int64), T.cast(self.head, T.int64)

    def has(self, turn: Expr) -> Expr:
        return self.exists & (self.layout.column(turn) < self.layout.form.dim)


@T.macro
def own_row(layout: Layout, cta: Expr, x: Buffer) -> Row:
    tokens, heads, _ = x.shape
    number = materialize(cta * (THREADS // layout.lanes) + T.get_thread_binding() // layout.lanes)
    token = materialize(T.truncdiv(number, heads))
    return Row(layout, token, materialize(number - token * heads), token < tokens)


@T.macro
def load_row(row: Row, source: Buffer) -> Buffer:
    layout = row.layout
    stored = T.alloc_local((layout.turns, layout.vector), source.dtype)
    values = T.alloc_local((layout.turns, layout.vector), T.float32)
    T.clear(stored)
    for turn in T.unroll(layout.turns):
        if row.has(turn):
            for i in T.vectorized(layout.vector):
                stored[turn, i] = source[(*row.index, layout.column(turn) + i)]
    for turn in T.unroll(layout.turns):
        for i in T.unroll(layout.vector):
            values[turn, i] = stored[turn, i]
    return values


@T.macro
def store_row(row: Row, target: Buffer, values: Buffer, scale: Expr = 1) -> None:
    layout = row.layout
    scaled = T.alloc_local((layout.vector,), T.float32)
    for turn in T.unroll(layout.turns):
        for i in T.unroll(layout.vector):
            scaled[i] = values[turn, i] * scale
        if row.has(turn):
            store_floats(target, row.index, layout.column(turn), scaled)


@T.macro
def rotate(row: Row, values: Buffer, cos: Buffer, sin: Buffer, direction: Expr) -> None:
    """In place. `direction` is 1, or -1 for the inverse."""
    layout, start = row.layout, row.layout.form.rope_start
    for turn in T.unroll(layout.turns):
        if row.has(turn) and layout.column(turn) >= start:
            cosines = load_floats(cos, row.index[:1], layout.column(turn) - start, layout.vector)
            sines = load_floats(sin, row.index[:1], layout.column(turn) - start, layout.vector)
            for i in T.unroll(0, layout.vector, 2):
                even, odd = materialize(values[turn, i]), materialize(values[turn, i + 1])
                sine = sines[i] * direction
                # The roundings are spelled out, so that the form in place gives the same bits.
                values[turn, i] = T.fma(even, cosines[i], -T.fmul(odd, sine))
                values[turn, i + 1] = T.fma(odd, cosines[i], T.fmul(even, sine))


@T.macro
def mean_product(layout: Layout, first: Buffer, second: Buffer) -> Expr:
    """Over the whole row. Every lane of the warp must call this."""
    total = T.alloc_var(T.float32)
    total = 0
    for turn in T.unroll(layout.turns):
        for i in T.unroll(layout.vector):
            total += first[turn, i] * second[turn, i]
    sum_over_lanes(total, layout.lanes)
    return materialize(total * (1 / layout.form.dim))


@T.macro
def inverse_rms(layout: Layout, values: Buffer, eps: Expr) -> Expr:
    return materialize(T.rsqrt(mean_product(layout, values, values) + eps))
