"""BF16 tiles in shared memory: rows of *panels* of 64 columns, swizzled for the tensor cores."""

from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM

PANEL = 64
ROPE_PANEL = LATENT_DIM // PANEL
# Those that copy a row of a panel, a vector each.
ROW_LANES = PANEL // VECTOR

PRELUDE = """
template <typename T, typename V>
__device__ __forceinline__ void store_unseen(const T* target, V value) { *(T*)target = value; }
"""


def lane() -> Expr:
    return T.get_thread_binding() & 31


@dataclass(frozen=True)
class Tile:
    """A view whose corner is at `row` and `column` of the panel that starts at vector `start`."""

    vectors: Buffer
    rows: int  # of each panel
    start: Expr = 0
    row: Expr = 0
    column: Expr = 0
    transposed: bool = False

    def panel(self, number: Expr) -> "Tile":
        return replace(self, start=self.start + number * (self.rows * ROW_LANES))

    def from_row(self, row: Expr) -> "Tile":
        """`row` is a multiple of 8, which keeps the swizzle's phase."""
        return replace(self, row=self.row + row)

    def within(self, column: Expr) -> "Tile":
        """From a column of the first panel. A view that starts inside a panel must end in it."""
        return replace(self, column=self.column + column)

    def from_column(self, column: Expr) -> "Tile":
        return self.panel(column // PANEL).within(column % PANEL)

    def transpose(self) -> "Tile":
        """For `multiply`: the rows in memory are the axis that is summed over."""
        return replace(self, transposed=True)

    def vector(self, row: Expr, number: Expr) -> Expr:
        """The place of one of a row's 8 vectors in the first panel."""
        swizzled = (self.column // VECTOR + number) ^ (row & 7)
        return self.start + (self.row + row) * ROW_LANES + swizzled

    def pointer(self, row: Expr, number: Expr) -> Expr:
        return T.access_ptr(self.vectors[self.vector(row, number), 0], "r", VECTOR)

    def as_floats(self) -> Buffer:
        """`vectors`, with four FP32 values in each."""
        return T.view(self.vectors, (int(self.vectors.shape[0]), VECTOR // 2), T.float32)


@T.macro
def allocate(rows: int, columns: int) -> Tile:
    tiles.set_passes()
    vectors = T.alloc_shared((rows * columns // VECTOR, VECTOR), T.bfloat16)
    return Tile(vectors, rows)


def table(shape: tuple[int, ...], dtype: str) -> Buffer:
    """Static, so that the tiles have the dynamic shared memory to themselves, and stay aligned."""
    return T.alloc_shared(shape, dtype, scope="shared")


def note(target: Buffer, index: tiles.Index, value: Expr) -> Expr:
    """A write to shared memory that no product reads.

    Told of it, TileLang would put a needless fence before the next product.
    """
    return T.call_extern("handle", "store_unseen", T.access_ptr(target[index], "r", 1), value)
