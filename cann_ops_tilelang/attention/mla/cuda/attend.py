"""The forward pass: persistent CTAs stream each list's keys past a group of heads.

Four warps hold the queries in registers and score (`scorers.py`), which leaves shared memory to
three stages of keys. The others hold the output, each some of its columns. They add up the values
of a scored stage, and then refill it (`stream.py`).
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, VECTOR, l2, softmax, tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    follow_previous_kernel,
    pinned,
    store_streaming,
)
from cann_ops_tilelang._cuda.tiles import HALVES
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM
from cann_ops_tilelang.attention.mla.cuda import keys, lists, panels, plan, rows, scorers, stream
from cann_ops_tilelang.attention.mla.cuda.panels import PANEL, WARP_ROWS, Tile, register
from cann_ops_tilelang.attention.mla.cuda.stream import KEYS, Items, Loader, Ring


@dataclass(frozen=True)
class _Output:
    ring: Ring
    items: Items
    out: Buffer
    partials: Buffer

    @property
    def columns(self) -> int:
        """Those of one warp."""
        shape = self.ring.shape
        return LATENT_DIM * shape.head_blocks // (stream.loader_threads(shape) // 32)


@dataclass(frozen=True)
class _Corner:
    """Of a warp's part of the output."""

    head: Expr
    part: Expr
    panels: int

    def columns_of(self, tile: Tile) -> Tile:
        return tile.panel(self.part * self.panels)

    @property
    def column(self) -> Expr:
        return self.part * (self.panels * PANEL)


def attend_program(group: int, dim: int, quantized: bool, arch: str) -> Program:
    shape = plan.forward_shape(group, arch)
    loaders = stream.loader_threads(shape)
    # Of the 504 registers that a loader, another and a scorer have. The output takes 2 a head.
    loader_registers = 160 if group == 64 else 136
    tokens, heads = T.dynamic("tokens", T.int64), T.dynamic("heads")
    split_rows, splits = T.dynamic("split_rows, splits")
    latent_type, rope_type = keys.cache_parameters(quantized)

    @T.prim_func
    def mla_attend(
        q: keys.heads_parameter("q", tokens, heads, dim),
        latent: latent_type(),
        rope: rope_type(),
        indices: lists.indices_parameter(tokens),
        offsets: lists.offsets_parameter(),
        offset_words: T.int32,
        sinks: rows.sinks_parameter(),
        has_sinks: T.int32,
        scale: T.float32,
        out: T.Tensor((tokens, heads, LATENT_DIM), T.bfloat16),
        statistics: rows.statistics_parameter(tokens, heads),
        partials: T.Tensor((split_rows, splits, LATENT_DIM), T.float32),
        states: T.Tensor((split_rows, splits, 2), T.float32),
        ctas: T.int32,
    ) -> None:
        with T.Kernel(ctas, threads=loaders + stream.SCORER_THREADS, prelude=l2.PRELUDE) as cta:
            softmax.fast_exponentials()
            ring = stream.allocate(shape)
            items = Items(T.cast(tokens, T.int32), (heads + group - 1) // group, splits)
            follow_previous_kernel(arch)
            if T.get_thread_binding() < loaders:
                if arch == HOPPER:
                    T.set_max_nreg(loader_registers, 0)
                cache = keys.Cache(latent, rope, dim)
                picks = lists.Lists(indices, offsets, offset_words, cache.slots)
                loader = stream.start_loader(ring, q, cache, picks, items, cta, ctas)
                _load_and_add(loader, _Output(ring, items, out, partials))
            else:
                if arch == HOPPER:
                    T.set_max_nreg(504 - 2 * loader_registers, 1)
                scorers.run(
                    ring, items, rows.Rows(statistics, sinks, has_sinks, scale), states, dim
                )

    return mla_attend


@T.macro
def _load_and_add(loader: Loader, output: _Output) -> None:
    """The first turn round the ring only fills it."""
    ring, shape = loader.ring, loader.ring.shape
    # The shuffle tells the compiler that the warp's part is uniform, as a descriptor must be.
    part = pinned(T.shfl_sync(T.get_thread_binding() // 32 // shape.head_blocks, 0))
    head = T.get_thread_binding() // 32 % shape.head_blocks * WARP_ROWS
    corner = _Corner(head, part, output.columns // PANEL)
    values = T.alloc_local((output.columns // 2,), T.float32)
    stage, turn = T.alloc_var(T.int32), T.alloc_var(T.int32)
    stage = 0
    turn = 0
    panels.clear(values)
    while turn >= 0:
        if turn >= shape.stages:
            ring.scored(stage).sync()
            step = pinned(ring.steps[stage])
            _rescale(ring, corner, values, stage)
            if step == KEYS:
                weights = ring.weights(stage).from_row(corner.head)
                columns = corner.columns_of(ring.tile(stage)).transpose()
                ring.cores.multiply(weights, columns, values, shape.keys, add=True)
                ring.cores.finish(values)
            else:
                if step >= loader.ctas:
                    _write(output, corner, values, stage, step - loader.ctas)
                if step >= output.items.count:
                    T.loop_break()
                panels.clear(values)
            ring.loaders.sync()
        stream.advance(loader, stage, turn == 0)
        stage = ring.after(stage)
        turn = T.min(turn + 1, shape.stages)


@T.macro
def _rescale(ring: Ring, corner: _Corner, values: Buffer, stage: Expr) -> None:
    factors = [pinned(ring.factors[stage, corner.head + panels.own_row(half)]) for half in HALVES]
    if T.any_sync((factors[0] != 1) | (factors[1] != 1)) != 0:
        for octet in T.unroll(values.shape[0] // 4):
            for half in HALVES:
                for i in T.unroll(2):
                    values[register(half, octet, i)] *= factors[half]


@T.macro
def _write(output: _Output, corner: _Corner, values: Buffer, stage: Expr, item: Expr) -> None:
    heads = output.out.shape[1]
    query, split, group = map(pinned, output.items.decode(item))
    first_head = group * output.ring.shape.heads + corner.head
    if output.items.splits == 1:
        staged = corner.columns_of(output.ring.tile(stage)).from_row(corner.head)
        panels.store(values, staged, output.out, (query, first_head, corner.column))
    else:
        for half in HALVES:
            head = first_head + panels.own_row(half)
            if head < heads:
                row = pinned(query * heads + head)
                for octet in T.unroll(output.columns // 8):
                    for i in T.vectorized(2):
                        column = corner.column + tiles.own_column(octet, i)
                        output.partials[row, split, column] = values[register(half, octet, i)]
