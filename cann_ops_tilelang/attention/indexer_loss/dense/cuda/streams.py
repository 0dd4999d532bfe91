"""The pipeline of every GEMM here: a warpgroup holds 64 rows in registers, and others stream past.

A stream is a sequence of *steps*, each of which brings 64 rows of a tensor into a stage of a ring.
Two steps bring the rows to hold, one for each warpgroup. Both multiply those of every other step.
On Hopper they take turns on the tensor cores, so one's epilogue hides behind the other's GEMMs:

    warpgroup 0   | GEMMs 2 | epilogue 2 | GEMMs 3    | epilogue 3 | GEMMs 4    |
    warpgroup 1             | GEMMs 2    | epilogue 2 | GEMMs 3    | epilogue 3 |
                                                      '-> the stage of step 2 is free

Holding 576 columns takes 144 registers, which leaves none for a producer warpgroup. So a warp of
the second warpgroup, which is the last to release a stage, refills it. On other GPUs all threads do
that by `cp.async`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, VECTOR, is_data_centre, mma, panels, tiles
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.panels import PANEL, ROW_LANES, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.plan import THREADS

STEP_ROWS = 64
# The steps that `hold` takes.
HELD_STEPS = 2
# A thread's registers for the dot products of one step, and their octets of columns.
DOTS, OCTETS = STEP_ROWS // 2, STEP_ROWS // 8

PRELUDE = """
__device__ __forceinline__ void fence_global_for_tma() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}
"""

_MAX_STAGES = 8
_REFILLING_WARP = 4
# In steps. A step may still use the stage of the one before.
_REFILL_LAG = 2
# Of the driver's tensor maps.
_BF16, _NO_INTERLEAVE, _SWIZZLE_128_BYTES, _L2_128_BYTES, _ZERO_FILL = 9, 0, 3, 2, 0


def parameter(name: str, rows: Expr, heads: Expr, dim: int) -> Buffer:
    """A tensor to stream, with any strides that are multiples of 16 bytes."""
    strides = T.dynamic(f"{name}_row_stride, {name}_head_stride", T.int64)
    return T.StridedTensor((rows, heads, dim), (*strides, 1), T.bfloat16)


def panels_of(source: Buffer) -> int:
    return ceil_div(int(source.shape[2]), PANEL)


@dataclass(frozen=True)
class Ring:
    """A CTA's shared memory, which each stream cuts into stages of its own size."""

    arch: str
    memory: Tile
    factors: Buffer  # one number for each row of a stage
    full: Buffer  # mbarriers, on Hopper
    empty: Buffer
    parities: Buffer  # a bit for each stage, which both its mbarriers follow
    warp: Expr

    @property
    def cores(self) -> mma.TensorCores:
        return mma.TensorCores(self.arch == HOPPER)

    @property
    def warpgroup(self) -> Expr:
        return self.warp // 4

    def own_rows(self, tile: Tile) -> Tile:
        """This warp's 16 of a step's rows."""
        return tile.from_row(self.warp % 4 * mma.WARP_ROWS)

    def own_row(self, half: int) -> Expr:
        """One of this thread's two, among those that its warpgroup holds."""
        return self.warp % 4 * mma.WARP_ROWS + mma.own_row(half)

    def turn_of(self, warpgroup: Expr) -> NamedBarrier:
        return NamedBarrier(FIRST_FREE_BARRIER + warpgroup, THREADS)


@T.macro
def allocate(arch: str) -> Ring:
    """With room for three, two or one of the widest steps. The CTA must `close` it."""
    widest_steps = 3 if arch == HOPPER else 2 if is_data_centre(arch) else 1
    memory = panels.allocate(STEP_ROWS, widest_steps * 576)
    factors = panels.table((_MAX_STAGES, STEP_ROWS), T.float32)
    full = T.alloc_barrier([1] * _MAX_STAGES) if arch == HOPPER else None
    empty = T.alloc_barrier([THREADS] * _MAX_STAGES) if arch == HOPPER else None
    parities = T.alloc_local((1,), T.int32)
    parities[0] = 0
    warp = uniform(T.get_thread_binding() // 32)
    ring = Ring(arch, memory, factors, full, empty, parities, warp)
    if ring.warpgroup == 1:
        pass_turn(ring)
    return ring


@T.macro
def close(ring: Ring) -> None:
    if ring.warpgroup == 0:
        take_turn(ring)


def uniform(value: Expr) -> Expr:
    """Tells the compiler that all lanes have this value, so it can live in a uniform register."""
    return materialize(T.shfl_sync(value, 0))


@T.macro
def take_turn(ring: Ring) -> None:
    if ring.arch == HOPPER:
        ring.turn_of(ring.warpgroup).sync()


@T.macro
def pass_turn(ring: Ring) -> None:
    if ring.arch == HOPPER:
        ring.turn_of(1 - ring.warpgroup).arrive()


@dataclass(frozen=True)
class Stage:
    ring: Ring
    number: Expr
    tile: Tile

    @property
    def full(self) -> Expr:
        return self.ring.full[self.number]

    def from_panel(self, panel: int) -> "Stage":
        return replace(self, tile=self.tile.panel(panel))


@dataclass(frozen=True)
class Stream:
    ring: Ring
    steps: Expr
    stage_panels: int
    load: Callable[[Expr, Stage], None]  # starts the copies of a step

    @property
    def stages(self) -> int:
        all_panels = int(self.ring.memory.vectors.shape[0]) // (STEP_ROWS * ROW_LANES)
        return min(all_panels // self.stage_panels, _MAX_STAGES)

    @property
    def refills_late(self) -> bool:
        """Narrow steps have stages to spare but no time, so a later one's GEMMs hide the refill."""
        return self.ring.arch == HOPPER and self.stages > 2 * _REFILL_LAG


@T.macro
def stage_of(stream: Stream, step: Expr) -> Stage:
    number = materialize(T.cast(T.cast(step, T.uint32) % stream.stages, T.int32))
    return Stage(stream.ring, number, stream.ring.memory.panel(number * stream.stage_panels))


@T.macro
def start(stream: Stream) -> None:
    """A barrier must have come after the end of the stream before."""
    if stream.ring.arch == HOPPER:
        if stream.ring.warp == _REFILLING_WARP:
            # Other CTAs may have written what this stream reads.
            T.call_extern("handle", "fence_global_for_tma")
            for step in T.serial(T.min(stream.steps, stream.stages)):
                _fill_by_tma(stream, step, stage_of(stream, step))
    else:
        for step in T.serial(stream.stages):
            _fill_by_cp_async(stream, step, stage_of(stream, step))


@T.macro
def wait(stream: Stream, step: Expr, unreleased: int = 0) -> Stage:
    """Steps are waited for in order, with at most `unreleased` earlier ones still in use."""
    stage = stage_of(stream, step)
    if stream.ring.arch == HOPPER:
        T.barrier_wait(stage.full, _parity(stage))
    else:
        T.ptx_wait_group(stream.stages - 1 - unreleased)
        T.sync_threads()
    return stage


@T.macro
def release(stream: Stream, step: Expr) -> None:
    ring, stage = stream.ring, stage_of(stream, step)
    if ring.arch == HOPPER:
        T.barrier_arrive(ring.empty[stage.number])
        ring.parities[0] ^= 1 << stage.number
        if not stream.refills_late:
            _refill(stream, step)
    else:
        T.sync_threads()
        _fill_by_cp_async(stream, step + stream.stages, stage)


@T.macro
def while_idle(stream: Stream, step: Expr) -> None:
    """Call this once in each step, best while its GEMMs run."""
    if stream.refills_late:
        _refill(stream, step - _REFILL_LAG)


@T.macro
def _refill(stream: Stream, step: Expr) -> None:
    """The stage of a step that this warp has released."""
    if stream.ring.warp == _REFILLING_WARP and step >= 0 and step + stream.stages < stream.steps:
        stage = stage_of(stream, T.max(step, 0))
        T.barrier_wait(stream.ring.empty[stage.number], _parity(stage) ^ 1)
        _fill_by_tma(stream, step + stream.stages, stage)


def _parity(stage: Stage) -> Expr:
    return stage.ring.parities[0] >> stage.number & 1


@T.macro
def _fill_by_tma(stream: Stream, step: Expr, stage: Stage) -> None:
    if materialize(T.call_extern(T.bool, "cute::elect_one_sync")):
        stream.load(step, stage)
        T.barrier_arrive(stage.full)


@T.macro
def _fill_by_cp_async(stream: Stream, step: Expr, stage: Stage) -> None:
    if step < stream.steps:
        stream.load(step, stage)
    T.ptx_commit_group()


@T.macro
def copy_rows(stage: Stage, source: Buffer, first_row: Expr, head: Expr) -> None:
    """One head of 64 rows. Rows and heads that `source` lacks arrive as zeros."""
    if stage.ring.arch == HOPPER:
        T.mbarrier_expect_tx(stage.full, 2 * STEP_ROWS * PANEL * panels_of(source))
        coordinates = 0, first_row, 0, head
        T.tma_load(_tensor_map(source), stage.full, stage.tile.pointer(0, 0), *coordinates, 0)
    else:
        for done in T.unroll(0, STEP_ROWS, THREADS // ROW_LANES):
            for panel in T.unroll(panels_of(source)):
                _fetch_vector(source, first_row, head, stage.tile, done, panel)


def _fetch_vector(
    source: Buffer, first_row: Expr, head: Expr, tile: Tile, done: Expr, panel: Expr
) -> Expr:
    """This thread's, in a panel of the rows after those that are `done`."""
    rows, heads, dim = source.shape
    row, lane = done + T.get_thread_binding() // ROW_LANES, T.get_thread_binding() % ROW_LANES
    exists = (first_row + row < rows) & (head < heads) & (lane * VECTOR < dim)
    column = panel * PANEL + lane * VECTOR % dim
    index = T.min(first_row + row, rows - 1), T.min(head, heads - 1), column
    place = tile.panel(panel).vector(row, lane), 0
    return tiles.fetch_elements(source, index, tile.vectors, place, VECTOR, exists)


def _tensor_map(source: Buffer) -> Expr:
    """Its axes are column, row, panel and head, so that one copy brings all panels of a step."""
    rows, heads, dim = source.shape
    sizes = min(int(dim), PANEL), rows, panels_of(source), heads
    strides = 2, 2 * source.strides[0], 2 * PANEL, 2 * source.strides[1]
    box = PANEL, STEP_ROWS, panels_of(source), 1
    options = _NO_INTERLEAVE, _SWIZZLE_128_BYTES, _L2_128_BYTES, _ZERO_FILL
    return T.create_tma_descriptor(
        _BF16, 4, source.data, *sizes, *strides, *box, 1, 1, 1, 1, *options
    )


@T.macro
def copy_factors(stage: Stage, by_head: Buffer, group: Expr, head: Expr) -> None:
    factors, thread = stage.ring.factors, T.get_thread_binding()
    if stage.ring.arch == HOPPER:
        T.mbarrier_expect_tx(stage.full, 4 * STEP_ROWS)
        ends = (
            T.access_ptr(factors[stage.number, 0], "r"),
            T.access_ptr(by_head[group, head, 0], "r"),
        )
        T.tma_load(*ends, stage.full, 4 * STEP_ROWS, 0)
    elif thread < STEP_ROWS // 4:
        index, place = (group, head, 4 * thread), (stage.number, 4 * thread)
        tiles.fetch_elements(by_head, index, factors, place, 4, None)


@T.macro
def own_factors(stage: Stage, octet: Expr) -> Buffer:
    """Those of this thread's two columns in an octet of the dot products."""
    pair = T.alloc_local((2,), T.float32)
    for i in T.vectorized(2):
        pair[i] = stage.ring.factors[stage.number, tiles.own_column(octet, i)]
    return pair


@T.macro
def hold(stream: Stream, step: Expr, held: Buffer, wait: Callable[..., Stage] = wait) -> None:
    """Read the rows of `step` into one warpgroup's registers, and the next into the other's."""
    # Registers that are written only under a condition would count as live all through the kernel.
    mma.clear(held)
    for warpgroup in T.serial(HELD_STEPS):
        stage = wait(stream, step + warpgroup)
        while_idle(stream, step + warpgroup)
        if stream.ring.warpgroup == warpgroup:
            mma.ldmatrix_a(stream.ring.own_rows(stage.tile), held)
        release(stream, step + warpgroup)


@T.macro
def dot_products(stream: Stream, step: Expr, stage: Stage, held: Buffer, dots: Buffer) -> None:
    """Of each held row with each row of the step."""
    take_turn(stage.ring)
    stage.ring.cores.gemm(held, stage.tile, dots, 2 * int(held.shape[0]))
    pass_turn(stage.ring)
    while_idle(stream, step)
    stage.ring.cores.wait(dots)
