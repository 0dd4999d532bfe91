"""The cube core's operands and accumulators."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import tilelang.ascend.language as T
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_l0c_layout, make_ascend_major_k_layout
from torch import Tensor

from cann_ops_tilelang._ascend.dialect import BYPASS_L2, Buffer, Scalar, materialize, on_pipe
from cann_ops_tilelang._torch.layouts import as_aligned

from .steps import Step

# The columns of a key that one GEMM takes. Two panels of 128 keys fill L0B.
PANEL = 128

_FRACTAL = 16
_QUERIES, FREE_MUTEX = 0, 2  # mutexes, one for each stage


def columns_of(panel: Scalar, width: int = PANEL) -> slice:
    return slice(panel * PANEL, panel * PANEL + width)


@T.macro
def for_each_panel(dim: int, body: Callable[..., None], *arguments: object) -> None:
    """Calls `body(panel, width, *arguments)`. The last panel may be narrower than the others."""
    if dim >= PANEL:
        for panel in T.serial(dim // PANEL):
            body(panel, PANEL, *arguments)
    if dim % PANEL:
        body(dim // PANEL, dim % PANEL, *arguments)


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
    def deal_out(
        self, number: Scalar, halves: Buffer, stage: Scalar, first: Scalar = 0, width: int = 0
    ) -> None:
        """Half the rows go to each vector core. For PTO, no copy may be wider than it is high.

        They go to the columns from `first` on. With a `width`, only so many of them go.
        """
        width = width if width else self.side * self.across
        step = min(width, self.side)
        for i in T.serial(width // step):
            T.dual_copy(
                self.squares[number * self.across + i, :, :step],
                halves[stage, :, first + i * step : first + (i + 1) * step],
            )


def heads_parameter(name: str, queries: Scalar, heads: Scalar, width: int) -> Buffer:
    """BF16 rows of [queries, heads], with any strides."""
    strides = T.dynamic(f"{name}_query_stride, {name}_head_stride", "int64")
    return T.StridedTensor((queries, heads, width), (*strides, 1), "bfloat16")


def as_heads(rows: Tensor) -> Tensor:
    """For a `heads_parameter`. TileLang gives a copy the bytes from head to head as an int32."""
    return as_aligned(rows, strided=rows.stride(1) * rows.itemsize < 2**31)


class Queries:
    """A work item's heads in L1. The next item's arrive while the cube core reads them.

    The first of `parts` is Q. If Q has both whole panels and a narrower one, that is the second.
    """

    def __init__(self, group: int, parts: Sequence[Buffer], cores: int) -> None:
        self.group, self.parts, self.cores = group, parts, cores
        self.stages = [T.alloc_l1((2, group, part.shape[2]), "bfloat16") for part in parts]
        T.annotate_layout({each: make_ascend_major_k_layout(each) for each in self.stages})

    def panel(self, stage: Scalar, panel: Scalar, width: int, part: int = 0) -> Buffer:
        if width < PANEL <= int(self.parts[part].shape[2]):
            return self.stages[part + 1][stage % 2, :, :]
        return self.stages[part][stage % 2, :, columns_of(panel, width)]

    def _stage(self, step: Step) -> Scalar:
        return materialize(T.truncdiv(step.item, self.cores) % 2)

    @inline
    def load(self, step: Step) -> None:
        """TileLang fills the rows past the last head with zeros."""
        query, stage = materialize(step.items.query(step.item)), self._stage(step)
        first = step.items.group(step.item) * self.group
        heads = slice(first, first + self.group)
        with on_pipe("MTE2", _QUERIES + stage):
            for i, stages in enumerate(self.stages):
                T.copy(
                    self.parts[i][query, heads, :], stages[stage % 2, :, :], l2_cache_ctrl=BYPASS_L2
                )

    @contextmanager
    def in_use(self, step: Step) -> Iterator[Scalar]:
        """Gives the stage that holds the step's heads, which MTE1 may read meanwhile."""
        stage = self._stage(step)
        with on_pipe("MTE1", _QUERIES + stage):
            yield stage
