"""Turns the columns that a row keeps into what the caller gets: positions, or cache slots."""

import math
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.keys import is_page
from cann_ops_tilelang.attention.hisa.cuda.window import Window


@dataclass(frozen=True)
class Output:
    """One row of the result. It holds positions, or cache slots if there is a `block_table`."""

    out: Buffer
    out_row: Expr  # in the call
    window: Window
    table: Buffer
    row: Expr  # in the chunk
    chosen: Buffer
    block_table: Buffer
    pages: Expr

    @property
    def vector(self) -> int:
        return math.gcd(self.window.settings.topk_tokens, 4)

    def final(self, value: Expr) -> Expr:
        """What is written for a result of `value_of`: a token in no page has the slot -1."""
        return value if self.block_table is None else T.max(value, -1)


@T.macro
def value_of(output: Output, column: Expr) -> Expr:
    """A column's position, or its cache slot.

    Values are consecutive within a block. In a page that does not exist, they are all negative.
    """
    size = output.window.settings.block_size
    value = T.alloc_var(T.int32)
    value = output.window.position(output.chosen, output.row, column)
    if output.block_table is not None:
        request = output.table[row_table.SOURCE, output.row]
        page = materialize(output.block_table[request, value // size])
        value = T.Select(is_page(page, output.pages), page, -1) * size + value % size
    return value


@T.macro
def keep_all(output: Output, threads: int) -> None:
    """Write a row that keeps all its tokens, and so needs no scores."""
    window, vector = output.window, output.vector
    topk = window.settings.topk_tokens
    values = T.alloc_local((vector,), T.int32)
    count = materialize(window.kept_keys)
    # Not `T.serial(thread, ...)`: TileLang runs a loop of zero or one trips once, unguarded.
    for sweep in T.serial(T.ceildiv(topk, threads * vector)):
        first = (sweep * threads + T.get_thread_binding()) * vector
        if first < topk:
            for i in T.unroll(vector):
                values[i] = T.Select(first + i < count, first + i, -1)
            if output.block_table is not None or window.drops_blocks:
                for i in T.unroll(vector):
                    if first + i < count:
                        values[i] = output.final(value_of(output, window.first_column + first + i))
            for i in T.vectorized(vector):
                output.out[output.out_row, first + i] = values[i]
