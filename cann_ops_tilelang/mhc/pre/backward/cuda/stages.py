"""The tiles of tokens that `project` keeps in shared memory, and how they get there.

A stage has a CTA's slice of each row of 16 tokens: their streams, then `grad_x`, then
`grad_streams`. Vector `v` of token `t` lies at `v ^ (t % 8)`, which spreads both the fetchers' and
the MMAs' accesses over all banks. The tokens' factors have a ring of their own, with one more slot.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize

from .form import Factors, Form
from .plan import TILE_TOKENS, Tiling

_FLOATS = 4  # in a vector


@dataclass(frozen=True)
class Stages:
    form: Form
    tiling: Tiling
    rows: Buffer
    factors: Buffer
    first_vector: Expr  # of the CTA's slice

    @property
    def grad_x(self) -> int:
        """Its number among a token's rows."""
        return self.form.streams

    def grad_streams(self, stream: Expr) -> Expr:
        return self.form.streams + self.form.stages_grad_x + stream

    def place(self, stage: Expr, row: Expr, token: Expr, vector: Expr) -> tiles.Index:
        return stage, row, token, vector ^ (token & 7)

    @property
    def is_fetcher(self) -> Expr:
        """A fetcher has one vector of each row of one token."""
        fetchers = self.tiling.fetchers
        return True if fetchers == self.tiling.threads else T.get_thread_binding() < fetchers

    @property
    def own_token(self) -> Expr:
        return T.get_thread_binding() // self.tiling.vectors

    @property
    def own_vector(self) -> Expr:
        return T.get_thread_binding() % self.tiling.vectors

    def own_place(self, stage: Expr, row: Expr) -> tiles.Index:
        return self.place(stage, row, self.own_token, self.own_vector)


@T.macro
def allocate(form: Form, tiling: Tiling, first_vector: Expr) -> Stages:
    tiles.set_passes()
    shape = tiling.stages, form.staged_rows, TILE_TOKENS, tiling.vectors, tiling.width
    rows = T.alloc_shared(shape, form.dtype)
    factors = T.alloc_shared((tiling.stages + 1, TILE_TOKENS, Factors.of(form).pitch), T.float32)
    return Stages(form, tiling, rows, factors, first_vector)


@T.macro
def fetch_rows(
    stages: Stages,
    residual: Buffer,
    grad_x: Buffer,
    grad_streams: Buffer,
    first_token: Expr,
    stage: Expr,
) -> None:
    """Tokens and channels past the last become zeros. A negative `first_token` fetches nothing."""
    form, width = stages.form, stages.tiling.width
    if stages.is_fetcher and first_token >= 0:
        token = materialize(first_token + stages.own_token)
        channel = materialize((stages.first_vector + stages.own_vector) * width)
        exists = token < residual.shape[0] and channel < residual.shape[2]
        for i in T.unroll(form.streams):
            _fetch(stages, residual, (token, i, channel), stage, i, exists)
        if form.stages_grad_x:
            _fetch(stages, grad_x, (token, channel), stage, stages.grad_x, exists)
        if form.given.streams:
            for i in T.unroll(form.streams):
                row = stages.grad_streams(i)
                _fetch(stages, grad_streams, (token, i, channel), stage, row, exists)


def _fetch(
    stages: Stages, source: Buffer, index: tiles.Index, stage: Expr, row: Expr, exists: Expr
) -> Expr:
    place = *stages.own_place(stage, row), 0
    return tiles.fetch_elements(source, index, stages.rows, place, stages.tiling.width, exists)


@T.macro
def fetch_factors(stages: Stages, factors: Buffer, first_token: Expr, slot: Expr) -> None:
    vectors = int(factors.shape[1]) // _FLOATS
    for first in tuple(range(0, TILE_TOKENS * vectors, stages.tiling.threads)):
        number = first + T.get_thread_binding()
        row, column = number // vectors, number % vectors * _FLOATS
        if row < TILE_TOKENS and first_token >= 0:
            token = materialize(first_token + row)
            place, exists = (slot, row, column), token < factors.shape[0]
            tiles.fetch_elements(factors, (token, column), stages.factors, place, _FLOATS, exists)


def after(slot: Expr, slots: int) -> Expr:
    return T.Select(slot == slots - 1, 0, slot + 1)


def before(slot: Expr, slots: int) -> Expr:
    return materialize(T.Select(slot == 0, slots - 1, slot - 1))


@T.macro
def load(source: Buffer, row: tiles.Index, vector: Expr, width: int, exists: Expr = True) -> Buffer:
    """One of a row's vectors, or zeros, in the source's dtype."""
    values = T.alloc_local((width,), source.dtype)
    if exists is not True:
        T.clear(values)
    if exists:
        for i in T.vectorized(width):
            values[i] = source[(*row, vector * width + i)]
    return values


@T.macro
def read(stages: Stages, place: tiles.Index) -> Buffer:
    """A staged vector, in FP32."""
    narrow = load(stages.rows, place, 0, stages.tiling.width)
    values = T.alloc_local((stages.tiling.width,), T.float32)
    if stages.form.dtype == "bfloat16":
        # A cast takes two instructions for the upper value of a word, where a mask is enough.
        for i in T.unroll(0, stages.tiling.width, 2):
            word = materialize(T.reinterpret(narrow[T.Ramp(i, 1, 2)], T.uint32))
            values[i] = T.reinterpret(word << 16, T.float32)
            values[i + 1] = T.reinterpret(word & T.uint32(0xFFFF0000), T.float32)
    else:
        for i in T.unroll(stages.tiling.width):
            values[i] = narrow[i]
    return values


@T.macro
def store(values: Buffer, target: Buffer, row: tiles.Index, vector: Expr = 0) -> None:
    width = int(values.shape[0])
    narrow = T.alloc_local((width,), target.dtype)
    for i in T.vectorized(width):
        narrow[i] = values[i]
    for i in T.vectorized(width):
        target[(*row, vector * width + i)] = narrow[i]
