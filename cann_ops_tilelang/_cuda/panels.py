"""BF16 tiles in shared memory, in the 128-byte swizzle that `ldmatrix` and WGMMA read.

A tile is cut into *panels* of 64 columns, which lie one after another. A row of a panel is eight
vectors of 16 bytes, and its vector `n` is stored at position `n ^ (row % 8)`. So the same vector of
eight consecutive rows covers every bank once.
"""

from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr

PANEL = 64
# The vectors in a row of a panel, and so the lanes that copy that row together.
ROW_LANES = PANEL // VECTOR

# A kernel that calls `store_shared_unfenced` needs this in its prelude.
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
        """`row` must be a multiple of 8, because the swizzle repeats every eight rows."""
        return replace(self, row=self.row + row)

    def within(self, column: Expr) -> "Tile":
        """Start at a column of the first panel. Such a view must also end in that panel."""
        return replace(self, column=self.column + column)

    def from_column(self, column: Expr) -> "Tile":
        return self.panel(column // PANEL).within(column % PANEL)

    def transpose(self) -> "Tile":
        """Make a GEMM sum over the rows in memory (MN-major), and not the columns (K-major)."""
        return replace(self, transposed=True)

    def vector(self, row: Expr, number: Expr) -> Expr:
        """The swizzled index in `vectors` of one of a row's eight vectors in the first panel."""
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
    """A small array in static shared memory.

    The tiles then have the dynamic shared memory to themselves, which keeps them aligned.
    """
    return T.alloc_shared(shape, dtype, scope="shared")


def store_shared_unfenced(target: Buffer, index: tiles.Index, value: Expr) -> Expr:
    """Write a value that no WGMMA reads to shared memory, without TileLang seeing the write.

    After any write to shared memory that it sees, TileLang puts a proxy fence before the next
    WGMMA. For such a value the fence only costs time.
    """
    return T.call_extern("handle", "store_unseen", T.access_ptr(target[index], "r", 1), value)


def store_floats_unfenced(tile: Tile, vector: Expr, values: Buffer, first: Expr) -> Expr:
    """The same for one of a tile's vectors, which gets four FP32 `values` from `first` on."""
    target = T.call_extern(
        "handle", "(float4*)", T.access_ptr(tile.vectors[vector, 0], "r", VECTOR)
    )
    return T.call_extern("handle", "store_unseen", target, values[T.Ramp(first, 1, 4)])
