"""What both passes do with a tile: find its tokens, load them, and take each column's softmax.

In UB, a tile's first rows are its own group's. With overlap, the previous group's follow, so an
entry that has none just has fewer terms.
"""

from dataclasses import dataclass

import tilelang.ascend.language as T
import torch
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    below,
    hardware_loop,
    materialize,
)
from cann_ops_tilelang._ascend.floats import load_floats
from cann_ops_tilelang.attention.compressor.form import Form

from .plan import STAGES, tile_of


@dataclass(frozen=True)
class Window:
    start: Scalar  # the first token of the entry's own group
    terms: Scalar


@dataclass(frozen=True)
class Group:
    """Where one group's part of a tile lies: in UB, and in the rows of a tensor of W columns."""

    back: int  # the tokens by which it lies before the entry's own group
    rows: slice
    columns: slice

    def tokens(self, window: Window) -> slice:
        first = window.start - self.back
        return slice(first, first + (self.rows.stop - self.rows.start))


@dataclass(frozen=True)
class Softmax:
    row_max: Vector
    inverse_sum: Vector
    entry: Vector


@T.macro
def last_at_or_before(starts: Buffer, value: Scalar) -> Scalar:
    """The last sequence to start at or before `value`, or the first if none does."""
    low, high = T.alloc_var("int32"), T.alloc_var("int32")
    low = 0
    high = starts.shape[0] - 2
    while low < high:
        middle = materialize((low + high + 1) >> 1)
        is_before = materialize(starts[middle] <= value)
        low = T.Select(is_before, middle, low)
        high = T.Select(is_before, high, middle - 1)
    return low


@T.macro
def find_window(form: Form, offsets: Buffer, cu_entries: Buffer, entry: Scalar) -> Window:
    sequence = last_at_or_before(cu_entries, entry)
    group = materialize(entry - cu_entries[sequence])
    start = materialize(offsets[sequence] + group * form.ratio)
    return Window(start, materialize(T.Select(group > 0, form.terms, form.ratio)))


class Span:
    """A core's job: the columns of one tile, in every `parts`-th entry from `part` on."""

    def __init__(self, form: Form, job: Scalar, parts: int) -> None:
        self.form, columns = form, tile_of(form).columns
        tile_number = materialize(job // parts)
        self.part = materialize(job - tile_number * parts)
        self.first = materialize(tile_number * columns)
        self.width = materialize(T.min(columns, form.dim - self.first))
        self.in_entry = slice(self.first, self.first + self.width)

    def groups(self) -> tuple[Group, ...]:
        ratio, own = self.form.ratio, self.first + (self.form.width - self.form.dim)
        found = [Group(0, slice(0, ratio), slice(own, own + self.width))]
        if self.form.overlap:
            found.append(Group(ratio, slice(ratio, 2 * ratio), self.in_entry))
        return tuple(found)


class Terms:
    """A tile's values and gates in stages, and its bias. The maths here runs in `T.SimdVF`."""

    def __init__(self, form: Form) -> None:
        self.form, self.tile = form, tile_of(form)
        self.shape = self.tile.rows, self.tile.columns
        self.registers = max(self.tile.columns // LANES, 1)
        self.values = T.alloc_shared((STAGES, *self.shape), form.values_dtype)
        self.gates = T.alloc_shared((STAGES, *self.shape), form.gates_dtype)
        self.bias = self.alloc_like_bias(form.bias_dtype)

    def alloc_like_bias(self, dtype: str | None) -> Buffer:
        return T.alloc_shared(self.shape, dtype) if self.form.has_bias else None

    @inline
    def load_bias(self, bias: Buffer, span: Span) -> None:
        for group in span.groups():
            T.copy(bias[:, group.columns], self.bias[group.rows, : span.width])

    @inline
    def load(
        self, stage: Scalar, values: Buffer, gates: Buffer, span: Span, window: Window
    ) -> None:
        for group in span.groups():
            if group.back < window.terms:
                source = group.tokens(window), group.columns
                T.copy(values[source], self.values[stage, group.rows, : span.width])
                T.copy(gates[source], self.gates[stage, group.rows, : span.width])

    def lanes(self) -> Vector:
        """Those that a store may write. In a narrow tile, the others hold the next rows."""
        return below(0, min(self.tile.columns, LANES))

    def logit(self, stage: Scalar, term: Scalar, column: Scalar) -> Vector:
        gate = load_floats(self.gates, (stage, term, column))
        return gate if self.bias is None else S.vadd(gate, load_floats(self.bias, (term, column)))

    def value(self, stage: Scalar, term: Scalar, column: Scalar) -> Vector:
        return load_floats(self.values, (stage, term, column))

    @inline
    def softmax(self, stage: Scalar, window: Window, column: Scalar) -> Softmax:
        """Of one register's columns."""
        row_max, row_sum = S.alloc_var("float32"), S.alloc_var("float32")
        pooled = S.alloc_var("float32")
        row_max = S.vdup(torch.finfo(torch.float32).min, "float32")
        row_sum = S.vdup(0.0, "float32")
        pooled = S.vdup(0.0, "float32")
        for term in hardware_loop(window.terms):
            row_max = S.vmax(row_max, self.logit(stage, term, column))
        for term in hardware_loop(window.terms):
            weight = S.vexp(S.vsub(self.logit(stage, term, column), row_max))
            row_sum = S.vadd(row_sum, weight)
            S.vmula(pooled, weight, self.value(stage, term, column))
        inverse_sum = S.vdiv(S.vdup(1.0, "float32"), row_sum, precision="ftz_true")
        return Softmax(row_max, inverse_sum, S.vmul(pooled, inverse_sum))
