"""GEMMs on the tiles of `panels.py`, written from the point of view of one warp.

    accumulator[16, N] (+)= a[16, depth] @ b[N, depth]^T

A warp's accumulator is a plain FP32 array of registers, in the layout of `tiles.py`, and its size
gives N. TileLang's own GEMM is issued by a whole CTA. These serve kernels in which warps with
different jobs take different parts of one tile.
"""

from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, tiles
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile, lane
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, store_streaming
from cann_ops_tilelang._cuda.tiles import register

WARP_ROWS = 16

_TYPES = "bf16", "bf16", "fp32"  # of A, B and the accumulator
_SWIZZLE_128_BYTES = 1


def own_row(half: int) -> Expr:
    """One of this thread's two rows, among its warp's 16."""
    return half * 8 + (lane() >> 2)


@dataclass(frozen=True)
class TensorCores:
    """How warps multiply: four as one with Hopper's WGMMA, or each by itself with `mma.sync`."""

    uses_wgmma: bool

    def gemm(
        self, a: Tile | Buffer, b: Tile, accumulator: Buffer, depth: int, add: bool = False
    ) -> None:
        """Start `a @ b^T`. `a` is the warp's 16 rows, in a tile or as `ldmatrix_a` left them."""
        (_gemm_wgmma if self.uses_wgmma else _gemm_mma_sync)(a, b, accumulator, depth, add)

    def wait(self, *accumulators: Buffer) -> None:
        """Wait for every GEMM that has been started. Only then may the `accumulators` be read."""
        if self.uses_wgmma:
            _wait_wgmma(*accumulators)

    def store_shared(self, tile: Tile, accumulator: Buffer) -> None:
        """Round a warp's accumulator to BF16, and write it at the tile's corner."""
        (_store_by_stmatrix if self.uses_wgmma else _store_in_pairs)(tile, accumulator)

    def fence(self) -> None:
        """Make this thread's writes to a tile visible to WGMMA. A barrier must still follow."""
        if self.uses_wgmma:
            _fence_proxy_async()


@T.macro
def _fence_proxy_async() -> None:
    T.fence_proxy_async()


@T.macro
def _gemm_mma_sync(a: Tile | Buffer, b: Tile, accumulator: Buffer, depth: int, add: bool) -> None:
    steps = min(depth // 16, 2)  # An MMA is 16 deep, and one `ldmatrix` of B serves up to two.
    a_registers = T.alloc_local((8 * steps,), T.bfloat16)
    b_registers = T.alloc_local((4 * steps,), T.bfloat16)
    if not add:
        clear(accumulator)
    for done in T.unroll(0, depth // 16, steps):
        if isinstance(a, Tile):
            for step in T.unroll(steps):
                _ldmatrix_a_step(a, (done + step) * 16, a_registers, step * 8)
        for octet in T.unroll(accumulator.shape[0] // 4):
            _ldmatrix_b(b, done * 16, steps, octet, b_registers)
            for step in T.unroll(steps):
                if isinstance(a, Tile):
                    mma_sync(a_registers, step * 8, b_registers, step * 4, accumulator, octet * 4)
                else:
                    mma_sync(a, (done + step) * 8, b_registers, step * 4, accumulator, octet * 4)


def mma_sync(a: Buffer, a_at: Expr, b: Buffer, b_at: Expr, c: Buffer, c_at: Expr) -> Expr:
    form = T.float32, "m16n8k16", "row", "col", *_TYPES
    return T.ptx_mma(*form, a.data, a_at, b.data, b_at, c.data, c_at, T.bool(False))


@T.macro
def _gemm_wgmma(a: Tile | Buffer, b: Tile, accumulator: Buffer, depth: int, add: bool) -> None:
    b_address = _address(b)
    if isinstance(a, Tile):
        a_address = _address(_of_warpgroup(a))
    T.warpgroup_fence_operand(accumulator, num_regs=int(accumulator.shape[0]))
    T.warpgroup_arrive()
    for step in T.unroll(depth // 16):
        form = T.float32, f"m64n{2 * int(accumulator.shape[0])}k16"
        # B and the accumulator, each with an offset of 0; whether to add; the signs of A and B.
        rest = _descriptor(b, b_address, step), 0, accumulator.data, 0, add or step > 0, 1, 1
        if isinstance(a, Tile):
            k_major = not a.transposed, not b.transposed
            T.ptx_wgmma_ss(*form, *k_major, *_TYPES, _descriptor(a, a_address, step), 0, *rest)
        else:
            T.ptx_wgmma_rs(*form, not b.transposed, *_TYPES, a.data, step * 8, *rest)
    T.warpgroup_commit_batch()


def _of_warpgroup(a: Tile) -> Tile:
    """Widen a view of a warp's 16 rows of A to its warpgroup's 64."""
    return replace(a, column=0) if a.transposed else replace(a, row=0)


def _address(tile: Tile) -> Expr:
    """The address of the tile's corner in shared memory, in units of 16 bytes."""
    base = T.call_extern(T.int32, "(int)smem_ptr_to_uint", tile.vectors.access_ptr("r"))
    return materialize((base >> 4) + tile.vector(0, 0))


def _descriptor(tile: Tile, address: Expr, step: Expr) -> Expr:
    """WGMMA's matrix descriptor for one step of 16 in depth.

    TileLang's own descriptor keeps its unused bits alive in registers, which then spill.
    """
    panel, eight_rows = tile.rows * ROW_LANES, 8 * ROW_LANES
    advance = 2 * step * eight_rows if tile.transposed else step // 4 * panel + step % 4 * 2
    low = T.cast(address + advance + ((panel if tile.transposed else 1) << 16), T.uint32)
    return T.cast(low, T.uint64) | T.uint64(_SWIZZLE_128_BYTES << 62 | eight_rows << 32)


@T.macro
def _wait_wgmma(*accumulators: Buffer) -> None:
    T.wait_wgmma(0)
    for accumulator in accumulators:
        T.warpgroup_fence_operand(accumulator, num_regs=int(accumulator.shape[0]))


@T.macro
def clear(accumulator: Buffer) -> None:
    for i in T.unroll(accumulator.shape[0]):
        accumulator[i] = 0


@T.macro
def ldmatrix_a(tile: Tile, registers: Buffer) -> None:
    """Read a warp's 16 rows into registers, to be the operand A of many GEMMs."""
    for step in T.unroll(registers.shape[0] // 8):
        _ldmatrix_a_step(tile, step * 16, registers, step * 8)


@T.macro
def transpose(source: Tile, first_column: int, target: Tile) -> None:
    """Copy a warp's 16 rows, from a column on, into 16 columns of all the rows of `target`."""
    steps = target.rows // 16
    registers = T.alloc_local((VECTOR * steps,), T.bfloat16)
    words = T.view(registers, (4 * steps,), T.int32)
    for step in T.unroll(steps):
        _ldmatrix_a_step(source, first_column + step * 16, registers, step * VECTOR)
    for step in T.unroll(steps):
        row, number = (lane() >> 4) * 8 + (lane() & 7), (lane() >> 3) & 1
        pointer, own = (
            target.from_row(step * 16).pointer(row, number),
            [words[4 * step + i] for i in range(4)],
        )
        T.call_extern("handle", "tl::ptx_stmatrix_m8n8_x4_trans", pointer, *own)


def _ldmatrix_a_step(tile: Tile, depth: Expr, registers: Buffer, first: Expr) -> Expr:
    """Read the 16 x 16 values of A from `depth` on, into eight of the `registers`."""
    if tile.transposed:
        source = tile.from_row(depth).pointer((lane() >> 4) * 8 + (lane() & 7), (lane() >> 3) & 1)
    else:
        source = tile.from_column(depth).pointer(lane() & 15, lane() >> 4)
    target = T.access_ptr(registers[first], "w", 8)
    return T.ptx_ldmatrix(T.bool(tile.transposed), 4, source, target)


def _ldmatrix_b(tile: Tile, depth: Expr, steps: int, octet: Expr, registers: Buffer) -> Expr:
    """Read B for eight columns of the accumulator, and one or two steps of 16 from `depth` on."""
    if tile.transposed:
        source = tile.from_row(depth).from_column(octet * 8).pointer(lane() % (16 * steps), 0)
    else:
        source = tile.from_row(octet * 8).from_column(depth).pointer(lane() & 7, lane() >> 3)
    target = T.access_ptr(registers[0], "w", 4 * steps)
    return T.ptx_ldmatrix(T.bool(tile.transposed), 2 * steps, source, target)


@T.macro
def _store_in_pairs(tile: Tile, accumulator: Buffer) -> None:
    pair = T.alloc_local((2,), T.bfloat16)
    for octet in T.unroll(accumulator.shape[0] // 4):
        for half in tiles.HALVES:
            for i in T.vectorized(2):
                pair[i] = accumulator[register(half, octet, i)]
            for i in T.vectorized(2):
                vector = tile.panel(octet // ROW_LANES).vector(own_row(half), octet % ROW_LANES)
                tile.vectors[vector, (lane() & 3) * 2 + i] = pair[i]


@T.macro
def _store_by_stmatrix(tile: Tile, accumulator: Buffer) -> None:
    """This takes a quarter of the instructions, but GPUs before Hopper lack `stmatrix`."""
    rounded = T.alloc_local((VECTOR,), T.bfloat16)
    words = T.view(rounded, (4,), T.int32)
    for step in T.unroll(accumulator.shape[0] // VECTOR):
        for i in T.vectorized(VECTOR):
            rounded[i] = accumulator[step * VECTOR + i]
        target = tile.from_column(step * 16).pointer(lane() & 15, lane() >> 4)
        T.call_extern("handle", "tl::ptx_stmatrix_m8n8_x4", target, *(words[i] for i in range(4)))


@T.macro
def store_global(
    cores: TensorCores,
    accumulator: Buffer,
    staged: Tile,
    target: Buffer,
    corner: tiles.Index,
    end_row: Expr = None,
) -> None:
    """Round a warp's accumulator into `target[matrix, row, column]`, from that `corner` on.

    Rows from `end_row` on are left out, or by default those past the matrix's last. The values pass
    through `staged` in shared memory, so that they are written in whole vectors.
    """
    cores.store_shared(staged, accumulator)
    store_staged(staged, WARP_ROWS, int(accumulator.shape[0]) // 4, target, corner, end_row)


@T.macro
def store_staged(
    staged: Tile, rows: int, octets: int, target: Buffer, corner: tiles.Index, end_row: Expr = None
) -> None:
    """The second half of `store_global`, for what this warp has just written to `staged`."""
    matrix, first_row, first_column = corner
    across = min(octets, ROW_LANES)
    vector = T.alloc_local((VECTOR,), T.bfloat16)
    T.sync_warp()
    for rows_done in tuple(range(0, rows, 32 // across)):
        row, number = rows_done + lane() // across, lane() % across
        if row < rows and first_row + row < (target.shape[1] if end_row is None else end_row):
            for panel in T.unroll(octets // across):
                for i in T.vectorized(VECTOR):
                    vector[i] = staged.vectors[staged.panel(panel).vector(row, number), i]
                column = first_column + panel * PANEL + number * VECTOR
                store_streaming(target, (matrix, first_row + row, column), vector)
