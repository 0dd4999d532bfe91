"""The GEMM behind both forms of the estimate, which therefore see the same scores, bit for bit.

A strided row is S tokens, and a token's place in it is its *phase*. Phase s of the keys meets phase
S-1-s of the queries, so the product has a depth of S * D, and needs no rearranged copy of either.
Each SM walks the visible tiles, and hands each to an epilogue while it is still in registers.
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
_MATH_THREADS = 2 * TILE_ROWS


@dataclass(frozen=True)
class Product:
    q: Buffer
    k: Buffer
    stride: int
    grid: Grid

    @property
    def depth(self) -> int:
        """Of one step: 128 bytes, the widest swizzle, if that divides D."""
        return math.gcd(int(self.q.shape[3]), 64)

    @property
    def steps(self) -> int:
        return self.stride * int(self.q.shape[3]) // self.depth


@dataclass(frozen=True)
class Tile:
    head: Expr  # counted from the grid's first, like `row`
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

    def place(self, step: Expr) -> tuple[Expr, Expr]:
        """A step's phase, and its part of D."""
        parts = int(self.states.shape[3]) // self.depth
        phase = step // parts
        return self.stride - 1 - phase if self.backwards else phase, step % parts


# It gets the thread's own scores, as `[half, octet, i]`.
Epilogue = Callable[[Buffer, Tile], None]


def threads(arch: str) -> int:
    return _MATH_THREADS + ring.PRODUCER_THREADS * (arch == HOPPER)


@T.macro
def for_each_tile(product: Product, cta: Expr, ctas: Expr, arch: str, epilogue: Epilogue) -> None:
    T.annotate_min_blocks_per_sm(1)
    stages = 256 // product.depth if arch == HOPPER else 2
    queries = tiles.operand(stages, TILE_ROWS, product.depth, product.q.dtype)
    keys = tiles.operand(stages, TILE_COLUMNS, product.depth, product.k.dtype)
    scores = tiles.accumulator(TILE_ROWS, TILE_COLUMNS)
    ticket = T.alloc_var(T.int32)
    ticket = cta

    if arch == HOPPER:
        slots = ring.allocate(stages, _MATH_THREADS)
        # The two warpgroups drift apart, so that one multiplies during the other's epilogue.
        if T.get_thread_binding() < _MATH_THREADS:
            T.set_max_nreg(232, 1)
            while ticket < product.grid.tiles:
                tile = _locate(product.grid, ticket)
                _multiply_from_ring(product.steps, queries, keys, scores, slots)
                epilogue(_own(scores), tile)
                ticket += ctas
        else:
            T.set_max_nreg(40, 0)
            if T.get_thread_binding() < _MATH_THREADS + 32:
                while ticket < product.grid.tiles:
                    tile = _locate(product.grid, ticket)
                    _fill_ring(product.steps, _operands(product, tile, queries, keys), slots)
                    ticket += ctas
    else:
        while ticket < product.grid.tiles:
            tile = _locate(product.grid, ticket)
            _fetch_and_multiply(
                product.steps, _operands(product, tile, queries, keys), scores, arch
            )
            epilogue(_own(scores), tile)
            ticket += ctas


@T.macro
def _locate(grid: Grid, ticket: Expr) -> Tile:
    """A head's tiles are numbered up each column in turn. The diagonal cuts some columns short."""
    head = materialize(T.truncdiv(ticket, grid.head_tiles))
    rest = T.alloc_var(T.int32)
    column = T.alloc_var(T.int32)
    rest = ticket - head * grid.head_tiles
    whole_columns = T.max((grid.diagonal + TILE_ROWS - 1) // TILE_COLUMNS + 1, 0)
    column = T.min(T.truncdiv(rest, grid.row_tiles), whole_columns)
    rest -= column * grid.row_tiles
    while rest >= _height(grid, column):
        rest -= _height(grid, column)
        column += 1
    row = materialize((grid.row_tiles - 1 - rest) * TILE_ROWS)
    return Tile(head, row, materialize(column * TILE_COLUMNS))


def _height(grid: Grid, column: Expr) -> Expr:
    return grid.row_tiles - T.max((column * TILE_COLUMNS - grid.diagonal) // TILE_ROWS, 0)


@T.macro
def _operands(product: Product, tile: Tile, queries: Buffer, keys: Buffer) -> list[_Operand]:
    batch, head, key_head = states.split_head(
        product.grid.first_head + tile.head, product.q, product.k
    )
    row = materialize(product.grid.first_row + tile.row)
    return [
        _Operand(product.q, queries, product.stride, batch, head, row, backwards=True),
        _Operand(product.k, keys, product.stride, batch, key_head, tile.column, backwards=False),
    ]


@T.macro
def _own(scores: Buffer) -> Buffer:
    """A new name for the thread's registers, which costs nothing."""
    own = T.alloc_local((2, OCTETS, 2), T.float32)
    for half in tiles.HALVES:
        for octet in T.unroll(OCTETS):
            for i in T.unroll(2):
                own[half, octet, i] = scores[tiles.own(half, octet, i)]
    return own


@T.macro
def _multiply_from_ring(
    steps: int, queries: Buffer, keys: Buffer, scores: Buffer, slots: ring.Ring
) -> None:
    T.clear(scores)
    for step in T.serial(steps):
        stage = ring.consumer_wait(slots)
        tiles.start_gemm(queries[stage, :, :], keys[stage, :, :], scores, HOPPER, transpose_B=True)
        tiles.finish_gemms(HOPPER, still_running=1)
        if step > 0:
            ring.consumer_release(slots, age=1)
    tiles.finish_gemms(HOPPER, scores)
    ring.consumer_release(slots)


@T.macro
def _fill_ring(steps: int, operands: list[_Operand], slots: ring.Ring) -> None:
    for step in T.serial(steps):
        stage = ring.producer_acquire(slots)
        for operand in operands:
            _load(operand, step, slots, stage)
        ring.producer_commit(slots, stage)


@T.macro
def _load(operand: _Operand, step: Expr, slots: ring.Ring, stage: Expr) -> None:
    """Rows and phases past the end of the tensor arrive as zeros.

    A ragged length is no box. It is two: the phases that the last row has, in every row, and all
    phases, in the rows before it.
    """
    source, stride = operand.states, operand.stride
    batch_step, head_step, token_step = states.strides(source)
    steps = batch_step, head_step, token_step * stride, token_step
    outer, last_token = source.shape[:2], source.shape[2] - 1
    last_row, last_phase = last_token // stride, last_token % stride
    tall = states.view(source, (*outer, last_row + 1, last_phase + 1, source.shape[3]), steps)
    wide = states.view(source, (*outer, T.max(last_row, 1), stride, source.shape[3]), steps)

    phase, part = operand.place(step)
    rows = slice(operand.first_row, operand.first_row + operand.staged.shape[1])
    columns = slice(part * operand.depth, (part + 1) * operand.depth)
    box = operand.batch, operand.head, rows, phase, columns
    if phase <= last_phase or last_row == 0:
        ring.load(slots, stage, tall[box], operand.staged)
    else:
        ring.load(slots, stage, wide[box], operand.staged)


@T.macro
def _fetch_and_multiply(steps: int, operands: list[_Operand], scores: Buffer, arch: str) -> None:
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
            tiles.fetch(sliced, locate, operand.staged, stage, _MATH_THREADS)


def _locator(operand: _Operand, step: Expr, length: Expr) -> tiles.Locate:
    phase, part = operand.place(step)

    def locate(row: Expr) -> tuple[tuple[Expr, ...], Expr]:
        token = (operand.first_row + row) * operand.stride + phase
        return (operand.batch, operand.head, T.min(token, length - 1), part), token < length

    return locate
