"""The queries in registers, as the operands A of the first GEMM.

The order of a dot product's terms is free. So in place of the pairs of columns that an MMA gives
each lane of a quad, a lane takes whole vectors: two of each of its warp's four panels, and one of
the RoPE panel. A vector is then the operand of two MMAs, its two *steps*, just as it is loaded.
That holds for the keys too, which need no `ldmatrix` and can be dequantised on their way.

With eight heads, rows 8 to 15 of A would be empty. They hold the second step, which halves the
registers. Both MMAs then take the same A, and half of each result is dropped.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, mma, panels, tiles
from cann_ops_tilelang._cuda.panels import PANEL
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.mla.cuda.few_heads.shape import THREADS
from cann_ops_tilelang.attention.mla.cuda.keys import ROPE_PANEL, Heads, TeamPanels
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM

STEPS = (0, 1)
PANEL_VECTORS = 2  # of a lane

# L2 evicts the queries first, and so keeps the keys.
PRELUDE = """
__device__ __forceinline__ void load_streaming(void* target, const void* source) {
  *(uint4*)target = __ldcs((const uint4*)source);
}
"""


@dataclass(frozen=True)
class Queries:
    registers: Buffer  # the operands A, `halves` of them for each of the lane's vectors
    halves: int
    columns: TeamPanels
    # With 16 heads, the two operands of the RoPE vector wait here in shared memory. Without their
    # registers, too few would be left to read the keys ahead of their MMAs.
    parked: Buffer | None

    @property
    def rope_vector(self) -> int:
        """It follows those of the latent panels."""
        return PANEL_VECTORS * self.columns.count

    def place(self, vector: int) -> tuple[Expr, Expr]:
        """The panel of one of the lane's vectors, and its number in a row of that panel."""
        if vector == self.rope_vector:
            return ROPE_PANEL, 4 * self.columns.team + quad_lane()
        panel, number = divmod(vector, PANEL_VECTORS)
        return self.columns.first + panel, PANEL_VECTORS * quad_lane() + number

    def operand(self, vector: int, step: int) -> int:
        """Where the eight values of an MMA's operand A start."""
        return (vector * self.halves + step % self.halves) * VECTOR

    def result_half(self, half: int, step: int) -> int:
        """The half of the rows of a step's MMAs that holds a half of the heads."""
        return half if self.halves == 2 else step


def quad_lane() -> Expr:
    return panels.lane() & 3


@T.macro
def load(source: Heads, query: Expr, halves: int, columns: TeamPanels) -> Queries:
    """Rows past the last head repeat it."""
    vectors = PANEL_VECTORS * columns.count + (source.dim > LATENT_DIM)
    registers = T.alloc_local((vectors * halves * VECTOR,), T.bfloat16)
    shape = len(STEPS), THREADS, VECTOR
    parked = panels.table(shape, T.bfloat16) if halves == 2 and source.dim > LATENT_DIM else None
    queries = Queries(registers, halves, columns, parked)
    for half in tuple(range(halves)):
        head = materialize(T.min(mma.own_row(half), source.latent.shape[1] - 1))
        for vector in tuple(range(vectors)):
            loaded = T.alloc_local((VECTOR,), T.bfloat16)
            _load_vector(source, queries, vector, query, head, loaded)
            for step in STEPS:
                for pair in (0, 1):
                    for i in T.vectorized(2):
                        own = tiles.register(queries.result_half(half, step), pair, i)
                        value = loaded[4 * step + 2 * pair + i]
                        registers[queries.operand(vector, step) + own] = value
    if parked is not None:
        for step in STEPS:
            first = queries.operand(queries.rope_vector, step)
            for i in T.vectorized(VECTOR):
                parked[step, T.get_thread_binding(), i] = registers[first + i]
    return queries


@T.macro
def unpark(queries: Queries) -> None:
    """Call this just before each use of the RoPE vector."""
    if queries.parked is not None:
        for step in STEPS:
            first = queries.operand(queries.rope_vector, step)
            for i in T.vectorized(VECTOR):
                queries.registers[first + i] = queries.parked[step, T.get_thread_binding(), i]


def _load_vector(
    source: Heads, queries: Queries, vector: int, query: Expr, head: Expr, target: Buffer
) -> Expr:
    panel, number = queries.place(vector)
    if vector == queries.rope_vector:
        first = source.rope[query, head, source.rope.shape[2] - PANEL + number * VECTOR]
    else:
        first = source.latent[query, head, panel * PANEL + number * VECTOR]
    pointers = T.access_ptr(target[0], "w", VECTOR), T.access_ptr(first, "r", VECTOR)
    return T.call_extern("handle", "load_streaming", *pointers)
