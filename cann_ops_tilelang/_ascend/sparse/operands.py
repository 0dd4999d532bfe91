"""The cube core's operands and accumulators."""

import tilelang.ascend.language as T
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_l0c_layout

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar

# The columns of a key that one GEMM takes. Two panels of 128 keys fill L0B.
PANEL = 128

_FRACTAL = 16


def columns_of(panel: Scalar, width: int = PANEL) -> slice:
    return slice(panel * PANEL, panel * PANEL + width)


def keep_order(rows: int, columns: int) -> None:
    """Call this before a GEMM that accumulates. A small one can overtake the one before it."""
    if rows * columns < 10 * _FRACTAL**2:
        T.evaluate(T.ascend_pipe_barrier("PIPE_M"))


class Accumulators:
    """L0C holds a matrix as strips of columns, so it can also be viewed as a row of squares."""

    def __init__(self, count: int, rows: int, columns: int) -> None:
        self.side, self.across = rows, columns // rows
        self.whole = T.alloc_l0c((count, rows, columns), "float32")
        self.squares = T.view(self.whole, (count * self.across, rows, rows))
        T.annotate_layout({self.squares: make_ascend_l0c_layout(self.squares)})

    @inline
    def deal_out(self, number: Scalar, halves: Buffer, stage: Scalar) -> None:
        """Half the rows go to each vector core. For PTO, no copy may be wider than it is high."""
        for i in T.serial(self.across):
            columns = slice(i * self.side, (i + 1) * self.side)
            T.dual_copy(self.squares[number * self.across + i, :, :], halves[stage, :, columns])
