"""The tiles of an attention kernel: GEMM operands in shared memory, and accumulators in registers.

A warp has 16 rows of an accumulator. Each thread has two of them, its `half` 0 and 1, and in each
two of every `octet` of eight columns. The four lanes of a quad share their rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T
from tilelang import PassConfigKey
from tilelang.language.meta import inline
from tilelang.layout import make_swizzled_layout

from cann_ops_tilelang._cuda import HOPPER, VECTOR, is_data_centre
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, warp_index

Index = tuple[Expr, ...]
# For a row of a tile: its index in a global tensor, less the last axis, and whether it exists.
Locate = Callable[[Expr], tuple[Index, Expr]]

HALVES = (0, 1)

# This check does not see the writes of `fetch_elements`.
UNSEEN_FETCHES = {PassConfigKey.TL_DISABLE_BUFFER_INIT_CHECK.value: True}
_PASSES = {
    # Proofs about swizzled or shifted indices would take minutes, and change nothing.
    PassConfigKey.ARITH_Z3_RLIMIT.value: 1,
    # Otherwise each statement of an `if` gets a copy of it, and a GEMM is parted from its wait.
    PassConfigKey.TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS.value: False,
    **UNSEEN_FETCHES,
}


@T.macro
def set_passes() -> None:
    T.annotate_pass_configs(_PASSES)


@T.macro
def operand(stages: int, rows: int, columns: int, dtype: str) -> Buffer:
    """Swizzled for the tensor cores. It also sets the passes that such a kernel needs."""
    set_passes()
    tile = T.alloc_shared((stages, rows, columns), dtype)
    T.annotate_layout({tile: make_swizzled_layout(tile)})
    return tile


@T.macro
def accumulator(rows: int, columns: int) -> Buffer:
    """Its layout is stated, so that a thread can index it with `own`."""
    fragment = T.alloc_fragment((rows, columns), T.float32)
    layout = T.Fragment((rows, columns), forward_thread_fn=_owner, forward_index_fn=_register)
    T.annotate_layout({fragment: layout})
    return fragment


def _owner(row: Expr, column: Expr) -> Expr:
    warp, quad, lane = row // 16, row % 8, column % 8 // 2
    return warp * 32 + quad * 4 + lane


def _register(row: Expr, column: Expr) -> Expr:
    return register(row % 16 // 8, column // 8, column % 2)


def register(half: Expr, octet: Expr, i: Expr) -> Expr:
    """Where a thread keeps `own(half, octet, i)`."""
    return octet * 4 + half * 2 + i


def own_row(half: int) -> Expr:
    thread = T.get_thread_binding()
    return thread // 32 * 16 + half * 8 + thread % 32 // 4


def own_column(octet: Expr, i: Expr = 0) -> Expr:
    return octet * 8 + T.get_thread_binding() % 4 * 2 + i


def is_first_in_quad() -> Expr:
    """The one thread that writes what belongs to a whole row."""
    return T.get_thread_binding() % 4 == 0


def own(half: int, octet: Expr, i: Expr) -> tuple[Expr, Expr]:
    return own_row(half), own_column(octet, i)


def own_vectors(
    rows: int, columns: int, threads: int, thread: Expr = None
) -> list[tuple[Expr, Expr]]:
    """The row and first column of each 16-byte vector of a tile that this thread copies.

    Neighbouring threads share a row. If the threads outnumber the vectors, some rows lie past it.
    """
    across = math.gcd(columns // VECTOR, threads)
    thread = T.get_thread_binding() if thread is None else thread
    return [
        (first_row + thread // across, first_column + thread % across * VECTOR)
        for first_row in range(0, rows, threads // across)
        for first_column in range(0, columns, across * VECTOR)
    ]


def stored_vectors(columns: int) -> list[tuple[Expr, Expr]]:
    """Those that this thread reads back in `store`. They lie in its own warp's 16 rows."""
    warp, lane = warp_index(), lane_index()
    return [(warp * 16 + row, column) for row, column in own_vectors(16, columns, 32, lane)]


@T.macro
def fetch(source: Buffer, locate: Locate, tile: Buffer, stage: Expr, threads: int) -> None:
    """Start to copy rows into a stage of an operand. Rows that do not exist become zeros."""
    _, rows, columns = map(int, tile.shape)
    for row, column in own_vectors(rows, columns, threads):
        index, exists = locate(row)
        if rows * math.gcd(columns // VECTOR, threads) % threads == 0 or row < rows:
            fetch_elements(source, (*index, column), tile, (stage, row, column), VECTOR, exists)


def fetch_elements(
    source: Buffer, index: Index, target: Buffer, place: Index, count: int, exists: Expr
) -> Expr:
    # Told of a write, TileLang would fence before the next GEMM, which reads another stage. The
    # fence that is needed is in `await_fetches`.
    pointers = T.access_ptr(target[place], "r", count), T.access_ptr(source[index], "r", count)
    return T.ptx_cp_async(*pointers, count, predicate=exists)


@T.macro
def await_fetches(arch: str) -> None:
    """A barrier, after which the tensor cores see everything that any thread has fetched."""
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    fence_and_sync(arch)


@T.macro
def fence_and_sync(arch: str) -> None:
    """A barrier, after which the tensor cores see every thread's writes to shared memory."""
    if arch == HOPPER:
        T.fence_proxy_async()
    T.sync_threads()


def stage_count(arch: str) -> int:
    """Only data-centre GPUs have the shared memory to fetch one step while they work on another."""
    return 2 if is_data_centre(arch) else 1


@dataclass(frozen=True)
class Pipeline:
    """Keeps a loop's operands coming. `fetch_next(stage)` fetches the next step, if any."""

    arch: str
    stages: int
    fetch_next: Callable[[Expr], None]
    parity: Buffer

    @property
    def stage(self) -> Expr:
        return self.parity[0] if self.stages == 2 else 0

    @inline
    def begin_step(self) -> None:
        await_fetches(self.arch)
        if self.stages == 2 and self.arch != HOPPER:
            self.fetch_next(self.stage ^ 1)

    @inline
    def behind_gemms(self) -> None:
        """Follows the start of a step's first GEMMs, which on Hopper hide the fetch's own work."""
        if self.arch == HOPPER:
            self.fetch_next(self.stage ^ 1)

    @inline
    def end_step(self) -> None:
        if self.stages == 2:
            self.parity[0] ^= 1
        else:
            T.sync_threads()
            self.fetch_next(0)


@T.macro
def start_pipeline(arch: str, staged: Buffer, fetch_next: Callable[[Expr], None]) -> Pipeline:
    """`staged` is one of the operands, which have one stage or two."""
    parity = T.alloc_local((1,), T.int32)
    parity[0] = 0
    fetch_next(0)
    return Pipeline(arch, int(staged.shape[0]), fetch_next, parity)


@T.macro
def start_gemm(a: Buffer, b: Buffer, product: Buffer, arch: str, **options: bool) -> None:
    """On Hopper it runs in the background, until `finish_gemms`."""
    gemm = T.wgmma_gemm if arch == HOPPER else T.gemm
    gemm(a, b, product, policy=T.GemmWarpPolicy.FullRow, **options)


@T.macro
def start_dots(a: Buffer, b: Buffer, dots: Buffer, arch: str) -> None:
    """Every row of `a` with every row of `b`."""
    start_gemm(a, b, dots, arch, transpose_B=True, clear_accum=True)


@T.macro
def finish_gemms(arch: str, *products: Buffer, still_running: int = 0) -> None:
    """Wait for all but the last `still_running` GEMMs, which completes `products`."""
    if arch == HOPPER:
        T.wait_wgmma(still_running)
        for product in products:
            T.warpgroup_fence_operand(product, num_regs=int(product.shape[1]) // 2)


@T.macro
def store(
    values: Buffer,
    factors: tuple[Expr, Expr],
    tile: Buffer,
    target: Buffer,
    locate: Locate,
    sync: Callable[[], Expr] = T.sync_threads,
    add: Expr = False,
) -> None:
    """Write an accumulator's scaled rows. They pass through `tile`, to leave in 16-byte vectors."""
    columns = int(values.shape[1])
    pair = T.alloc_local((2,), T.float32)
    # A loop without steps leaves its fetches in flight.
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    sync()
    for half in HALVES:
        factor = factors[half]
        for octet in T.unroll(columns // 8):
            for i in T.unroll(2):
                pair[i] = values[own(half, octet, i)] * factor
            for i in T.vectorized(2):
                tile[0, own_row(half), own_column(octet, i)] = pair[i]
    T.sync_warp()
    for row, column in stored_vectors(columns):
        index, exists = locate(row)
        if exists:
            if add:
                for i in T.vectorized(VECTOR):
                    target[(*index, column + i)] += tile[0, row, column + i]
            else:
                for i in T.vectorized(VECTOR):
                    target[(*index, column + i)] = tile[0, row, column + i]
