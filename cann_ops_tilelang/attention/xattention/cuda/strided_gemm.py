"""The GEMM of the estimate. With S the stride:

    A[i, j] = sum over s < S of q[i * S + S - 1 - s] . k[j * S + s]

The one-call and three-stage estimates both use it, so they see the same scores, bit for bit.

A strided row is S tokens, and a token's position in it is its *phase*. Phase s of the keys meets
phase S - 1 - s of the queries, so this is a GEMM with a K dimension of S * D. It reads Q and K
where they lie, a step at a time: one phase, and up to 64 of the D channels.

The kernel is persistent. Each CTA walks its share of the visible tiles of A, and hands each one to
an epilogue while it is still in registers. On Hopper it is warp-specialised:

    producer warp -TMA-> ring of Q and K -wgmma-> consumer warpgroup 0, rows  0-63  -> epilogue
                                         -wgmma-> consumer warpgroup 1, rows 64-127 -> epilogue

On other GPUs the same two warpgroups load the next step by `cp.async`, into a second stage.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, ring, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.xattention.cuda import states
from cann_ops_tilelang.attention.xattention.cuda.plan import TILE_COLUMNS, TILE_ROWS, Grid

OCTETS = TILE_COLUMNS // 8

# A warp has 16 whole rows of a tile, so a row's statistics stay within four lanes.
_CONSUMER_THREADS = 2 * TILE_ROWS


@dataclass(frozen=True)
class Problem:
    q: Buffer
    k: Buffer
    stride: int
    grid: Grid

    @property
    def depth(self) -> int:
        """The channels in one step: 128 bytes, which is the widest swizzle, if that divides D."""
        return math.gcd(int(self.q.shape[3]), 64)

    @property
    def steps(self) -> int:
        return self.stride * int(self.q.shape[3]) // self.depth


@dataclass(frozen=True)
class Tile:
    head: Expr  # `head` and `row` are counted from the grid's first
    row: Expr
    column: Expr


@dataclass(frozen=True)
class _Operand:
    """The strided rows of Q or K that a tile needs, and the stages that they pass through."""

    states: Buffer
    staged: Buffer
    stride: int
    batch: Expr
    head: Expr
    first_row: Expr
    backwards: bool

    @property
    def depth(self) -> int:
        return int(self.staged.shape[2])

    def coordinates(self, step: Expr) -> tuple[Expr, Expr]:
        """A step's phase, and the number of its slice of D."""
        depth_slices = int(self.states.shape[3]) // self.depth
        phase = step // depth_slices
        return self.stride - 1 - phase if self.backwards else phase, step % depth_slices


# An epilogue gets the thread's own scores, indexed `[half, octet, i]` as in `tiles.own`.
Epilogue = Callable[[Buffer, Tile], None]


def threads(arch: str) -> int:
    return _CONSUMER_THREADS + ring.PRODUCER_THREADS * (arch == HOPPER)


@T.macro
def for_each_tile(problem: Problem, cta: Expr, ctas: Expr, arch: str, epilogue: Epilogue) -> None:
    T.annotate_min_blocks_per_sm(1)
    stages = 256 // problem.depth if arch == HOPPER else 2
    queries = tiles.operand(stages, TILE_ROWS, problem.depth, problem.q.dtype)
    keys = tiles.operand(stages, TILE_COLUMNS, problem.depth, problem.k.dtype)
    scores = tiles.accumulator(TILE_ROWS, TILE_COLUMNS)
    work_item = T.alloc_var(T.int32)
    work_item = cta

    if arch == HOPPER:
        stage_ring = ring.allocate(stages, _CONSUMER_THREADS)
        # The two warpgroups drift apart, so that one multiplies during the other's epilogue.
        if T.get_thread_binding() < _CONSUMER_THREADS:
            T.set_max_nreg(232, 1)
            while work_item < problem.grid.tiles:
                tile = _locate(problem.grid, work_item)
                _consume(problem.steps, queries, keys, scores, stage_ring)
                epilogue(_own(scores), tile)
                work_item += ctas
        else:
            T.set_max_nreg(40, 0)
            if T.get_thread_binding() < _CONSUMER_THREADS + 32:
                while work_item < problem.grid.tiles:
                    tile = _locate(problem.grid, work_item)
                    _produce(problem.steps, _operands(problem, tile, queries, keys), stage_ring)
                    work_item += ctas
    else:
        while work_item < problem.grid.tiles:
            tile = _locate(problem.grid, work_item)
            _gemm_with_cp_async(
                problem.steps, _operands(problem, tile, queries, keys), scores, arch
            )
            epilogue(_own(scores), tile)
            work_item += ctas


@T.macro
def _locate(grid: Grid, work_item: Expr) -> Tile:
    """The tile of a work item.

    A head's tiles are numbered column by column, each from its last row upwards. The diagonal cuts
    the later columns short, and those are counted off one at a time.
    """
    head = materialize(T.truncdiv(work_item, grid.head_tiles))
    rest = T.alloc_var(T.int32)
    column = T.alloc_var(T.int32)
    rest = work_item - head * grid.head_tiles
    whole_columns = T.max((grid.diagonal + TILE_ROWS - 1) // TILE_COLUMNS + 1, 0)
    column = T.min(T.truncdiv(rest, grid.row_tiles), whole_columns)
    rest -= column * grid.row_tiles
    while rest >= _height(grid, column):
        rest -= _height(grid, column)
        column += 1
    row = materialize((grid.row_tiles - 1 - rest) * TILE_ROWS)
    return Tile(head, row, materialize(column * TILE_COLUMNS))


def _height(grid: Grid, column: Expr) -> Expr:
    """The number of visible tiles in a column of tiles."""
    return grid.row_tiles - T.max((column * TILE_COLUMNS - grid.diagonal) // TILE_ROWS, 0)


@T.macro
def _operands(problem: Problem, tile: Tile, queries: Buffer, keys: Buffer) -> list[_Operand]:
    batch, head, key_head = states.split_head(
        problem.grid.first_head + tile.head, problem.q, problem.k
    )
    row = materialize(problem.grid.first_row + tile.row)
    return [
        _Operand(problem.q, queries, problem.stride, batch, head, row, backwards=True),
        _Operand(problem.k, keys, problem.stride, batch, key_head, tile.column, backwards=False),
    ]


@T.macro
def _own(scores: Buffer) -> Buffer:
    """The thread's share of the accumulator as a local array. The compiler removes the copy."""
    own = T.alloc_local((2, OCTETS, 2), T.float32)
    for half in tiles.HALVES:
        for octet in T.unroll(OCTETS):
            for i in T.unroll(2):
                own[half, octet, i] = scores[tiles.own(half, octet, i)]
    return own


@T.macro
def _consume(
    steps: int, queries: Buffer, keys: Buffer, scores: Buffer, stage_ring: ring.Ring
) -> None:
    T.clear(scores)
    for step in T.serial(steps):
        stage = ring.consumer_wait(stage_ring)
        tiles.start_gemm(queries[stage, :, :], keys[stage, :, :], scores, HOPPER, transpose_B=True)
        tiles.finish_gemms(HOPPER, still_running=1)
        if step > 0:
            ring.consumer_release(stage_ring, age=1)
    tiles.finish_gemms(HOPPER, scores)
    ring.consumer_release(stage_ring)


@T.macro
def _produce(steps: int, operands: list[_Operand], stage_ring: ring.Ring) -> None:
    for step in T.serial(steps):
        stage = ring.producer_acquire(stage_ring)
        for operand in operands:
            _load(operand, step, stage_ring, stage)
        ring.producer_commit(stage_ring, stage)


@T.macro
def _load(operand: _Operand, step: Expr, stage_ring: ring.Ring, stage: Expr) -> None:
    """Rows and phases past the end of the tensor arrive as zeros.

    TMA copies from a rectangular view, but the last strided row may lack some phases. So there are
    two views. `tall` has every row, and only the phases that the last row has. `wide` has every
    phase, and only the rows before the last.
    """
    source, stride = operand.states, operand.stride
    batch_step, head_step, token_step = states.strides(source)
    steps = batch_step, head_step, token_step * stride, token_step
    outer, last_token = source.shape[:2], source.shape[2] - 1
    last_row, last_phase = last_token // stride, last_token % stride
    tall = states.view(source, (*outer, last_row + 1, last_phase + 1, source.shape[3]), steps)
    wide = states.view(source, (*outer, T.max(last_row, 1), stride, source.shape[3]), steps)

    phase, depth_slice = operand.coordinates(step)
    rows = slice(operand.first_row, operand.first_row + operand.staged.shape[1])
    columns = slice(depth_slice * operand.depth, (depth_slice + 1) * operand.depth)
    box = operand.batch, operand.head, rows, phase, columns
    if phase <= last_phase or last_row == 0:
        ring.load(stage_ring, stage, tall[box], operand.staged)
    else:
        ring.load(stage_ring, stage, wide[box], operand.staged)


@T.macro
def _gemm_with_cp_async(steps: int, operands: list[_Operand], scores: Buffer, arch: str) -> None:
    queries, keys = (operand.staged for operand in operands)
    upcoming = T.alloc_local((1,), T.int32)
    T.clear(scores)
    upcoming[0] = 0
    fetch_next = functools.partial(_fetch, operands, steps, upcoming)
    pipeline = tiles.start_pipeline(arch, queries, fetch_next)
    while upcoming[0] < steps:
        upcoming[0] += 1
        pipeline.begin_step()
        stage = pipeline.stage
        tiles.start_gemm(queries[stage, :, :], keys[stage, :, :], scores, arch, transpose_B=True)
        pipeline.end_step()


@T.macro
def _fetch(operands: list[_Operand], steps: int, upcoming: Buffer, stage: Expr) -> None:
    if upcoming[0] < steps:
        for operand in operands:
            source, length = operand.states, operand.states.shape[2]
            shape = *source.shape[:3], source.shape[3] // operand.depth, operand.depth
            sliced = states.view(source, shape, (*states.strides(source), operand.depth))
            locate = _locator(operand, upcoming[0], length)
            tiles.fetch(sliced, locate, operand.staged, stage, _CONSUMER_THREADS)


def _locator(operand: _Operand, step: Expr, length: Expr) -> tiles.Locate:
    phase, depth_slice = operand.coordinates(step)

    def locate(row: Expr) -> tuple[tuple[Expr, ...], Expr]:
        token = (operand.first_row + row) * operand.stride + phase
        return (operand.batch, operand.head, T.min(token, length - 1), depth_slice), token < length

    return locate
