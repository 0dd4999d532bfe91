"""Products of tiles, stated for each warp.

A warp's part of a product has 16 rows, and is a plain array of registers in the layout of
`_cuda.tiles`. TileLang's GEMM would do for a whole CTA, but here warps with different jobs take
different parts of one tile.
"""

from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, store_streaming
from cann_ops_tilelang._cuda.tiles import register
from cann_ops_tilelang.attention.mla.cuda.panels import PANEL, ROW_LANES, Tile, lane

WARP_ROWS = 16

_TYPES = "bf16", "bf16", "fp32"
_SWIZZLE_128_BYTES = 1


def own_row(half: int) -> Expr:
    """Among its warp's 16."""
    return half * 8 + (lane() >> 2)


@dataclass(frozen=True)
class Cores:
    """How warps multiply: four as one with Hopper's WGMMA, or each by itself with `mma.sync`."""

    in_warpgroups: bool

    def multiply(
        self, a: Tile | Buffer, b: Tile, product: Buffer, depth: int, add: bool = False
    ) -> None:
        """Start `a @ b^T`, where `a` is the warp's 16 rows, in a tile or as `hold` left them."""
        (_start_wgmma if self.in_warpgroups else _run_mma)(a, b, product, depth, add)

    def finish(self, *products: Buffer) -> None:
        if self.in_warpgroups:
            _await_wgmma(*products)

    def write(self, tile: Tile, values: Buffer) -> None:
        """Round a warp's part of a product into the tile's corner."""
        (_write_matrices if self.in_warpgroups else _write_pairs)(tile, values)

    def publish(self) -> None:
        """Comes between a thread's writes to a tile and the barrier before its use."""
        if self.in_warpgroups:
            _fence()


@T.macro
def _fence() -> None:
    T.fence_proxy_async()


@T.macro
def _run_mma(a: Tile | Buffer, b: Tile, product: Buffer, depth: int, add: bool) -> None:
    steps = min(depth // 16, 2)  # of 16 in depth, which one read serves
    first, second = T.alloc_local((8 * steps,), T.bfloat16), T.alloc_local((4 * steps,), T.bfloat16)
    if not add:
        clear(product)
    for done in T.unroll(0, depth // 16, steps):
        if isinstance(a, Tile):
            for step in T.unroll(steps):
                _read_first_factor(a, (done + step) * 16, first, step * 8)
        for octet in T.unroll(product.shape[0] // 4):
            _read_second_factor(b, done * 16, steps, octet, second)
            for step in T.unroll(steps):
                if isinstance(a, Tile):
                    _mma(first, step * 8, second, step * 4, product, octet * 4)
                else:
                    _mma(a, (done + step) * 8, second, step * 4, product, octet * 4)


def _mma(a: Buffer, a_at: Expr, b: Buffer, b_at: Expr, c: Buffer, c_at: Expr) -> Expr:
    form = T.float32, "m16n8k16", "row", "col", *_TYPES
    return T.ptx_mma(*form, a.data, a_at, b.data, b_at, c.data, c_at, T.bool(False))


@T.macro
def _start_wgmma(a: Tile | Buffer, b: Tile, product: Buffer, depth: int, add: bool) -> None:
    second = _address(b)
    if isinstance(a, Tile):
        first = _address(_of_warpgroup(a))
    T.warpgroup_fence_operand(product, num_regs=int(product.shape[0]))
    T.warpgroup_arrive()
    for step in T.unroll(depth // 16):
        form = T.float32, f"m64n{2 * int(product.shape[0])}k16"
        rest = _descriptor(b, second, step), 0, product.data, 0, add or step > 0, 1, 1
        if isinstance(a, Tile):
            majors = not a.transposed, not b.transposed
            T.ptx_wgmma_ss(*form, *majors, *_TYPES, _descriptor(a, first, step), 0, *rest)
        else:
            T.ptx_wgmma_rs(*form, not b.transposed, *_TYPES, a.data, step * 8, *rest)
    T.warpgroup_commit_batch()


def _of_warpgroup(a: Tile) -> Tile:
    """The 64 rows of which a warp has 16."""
    return replace(a, column=0) if a.transposed else replace(a, row=0)


def _address(tile: Tile) -> Expr:
    """Of its corner, in vectors."""
    base = T.call_extern(T.int32, "(int)smem_ptr_to_uint", tile.vectors.access_ptr("r"))
    return materialize((base >> 4) + tile.vector(0, 0))


def _descriptor(tile: Tile, address: Expr, step: Expr) -> Expr:
    """Of a step of 16 in depth. TileLang's own keeps its unused bits alive, and spills them."""
    panel, eight_rows = tile.rows * ROW_LANES, 8 * ROW_LANES
    advance = 2 * step * eight_rows if tile.transposed else step // 4 * panel + step % 4 * 2
    low = T.cast(address + advance + ((panel if tile.transposed else 1) << 16), T.uint32)
    return T.cast(low, T.uint64) | T.uint64(_SWIZZLE_128_BYTES << 62 | eight_rows << 32)


@T.macro
def _await_wgmma(*products: Buffer) -> None:
    T.wait_wgmma(0)
    for product in products:
        T.warpgroup_fence_operand(product, num_regs=int(product.shape[0]))


@T.macro
def clear(values: Buffer) -> None:
    for i in T.unroll(values.shape[0]):
        values[i] = 0


@T.macro
def hold(tile: Tile, held: Buffer) -> None:
    """Read a warp's 16 rows into registers, as the first factor of products."""
    for step in T.unroll(held.shape[0] // 8):
        _read_first_factor(tile, step * 16, held, step * 8)


def _read_first_factor(tile: Tile, depth: Expr, held: Buffer, place: Expr) -> Expr:
    if tile.transposed:
        source = tile.from_row(depth).pointer((lane() >> 4) * 8 + (lane() & 7), (lane() >> 3) & 1)
    else:
        source = tile.from_column(depth).pointer(lane() & 15, lane() >> 4)
    return T.ptx_ldmatrix(T.bool(tile.transposed), 4, source, T.access_ptr(held[place], "w", 8))


def _read_second_factor(tile: Tile, depth: Expr, steps: int, octet: Expr, held: Buffer) -> Expr:
    """For one step of 16 in depth, or two."""
    if tile.transposed:
        source = tile.from_row(depth).from_column(octet * 8).pointer(lane() % (16 * steps), 0)
    else:
        source = tile.from_row(octet * 8).from_column(depth).pointer(lane() & 7, lane() >> 3)
    target = T.access_ptr(held[0], "w", 4 * steps)
    return T.ptx_ldmatrix(T.bool(tile.transposed), 2 * steps, source, target)


@T.macro
def _write_pairs(tile: Tile, values: Buffer) -> None:
    pair = T.alloc_local((2,), T.bfloat16)
    for octet in T.unroll(values.shape[0] // 4):
        for half in tiles.HALVES:
            for i in T.vectorized(2):
                pair[i] = values[register(half, octet, i)]
            for i in T.vectorized(2):
                place = tile.panel(octet // ROW_LANES).vector(own_row(half), octet % ROW_LANES)
                tile.vectors[place, (lane() & 3) * 2 + i] = pair[i]


@T.macro
def _write_matrices(tile: Tile, values: Buffer) -> None:
    """A quarter of the instructions, of a kind that older GPUs lack."""
    rounded = T.alloc_local((VECTOR,), T.bfloat16)
    words = T.view(rounded, (4,), T.int32)
    for step in T.unroll(values.shape[0] // VECTOR):
        for i in T.vectorized(VECTOR):
            rounded[i] = values[step * VECTOR + i]
        target = tile.from_column(step * 16).pointer(lane() & 15, lane() >> 4)
        T.call_extern("handle", "tl::ptx_stmatrix_m8n8_x4", target, *(words[i] for i in range(4)))


@T.macro
def store(cores: Cores, values: Buffer, staged: Tile, target: Buffer, corner: tiles.Index) -> None:
    """Round a warp's part of a product into `[queries, heads, D]`, as far as there are heads.

    It passes through `staged`, to leave in whole vectors.
    """
    query, first_head, first_column = corner
    octets = int(values.shape[0]) // 4
    across = min(octets, ROW_LANES)
    vector = T.alloc_local((VECTOR,), T.bfloat16)
    cores.write(staged, values)
    T.sync_warp()
    for first_row in tuple(range(0, WARP_ROWS, 32 // across)):
        row, number = first_row + lane() // across, lane() % across
        if row < WARP_ROWS and first_head + row < target.shape[1]:
            for panel in T.unroll(octets // across):
                for i in T.vectorized(VECTOR):
                    vector[i] = staged.vectors[staged.panel(panel).vector(row, number), i]
                column = first_column + panel * PANEL + number * VECTOR
                store_streaming(target, (query, first_head + row, column), vector)
