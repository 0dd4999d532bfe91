"""The forward pass: persistent CTAs stream each list's keys past a group of heads.

Four warps hold the queries in registers and score (`scorers.py`), which leaves shared memory to
three stages of keys. The others hold the output, each some of its columns. They add up the values
of a scored stage, and then refill it (`loaders.py`).
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, l2, mma, panels, softmax, tiles
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM
from cann_ops_tilelang.attention.mla.cuda import keys, lists, loaders, plan, rows, scorers, stages
from cann_ops_tilelang.attention.mla.cuda.loaders import Loader
from cann_ops_tilelang.attention.mla.cuda.stages import KEYS, Items

# On Hopper, what a scorer and one loader of each warpgroup have together.
_REGISTERS = 504


def attend_program(group: int, dim: int, quantized: bool, arch: str) -> Program:
    shape = plan.forward_shape(group, arch)
    threads, teams = stages.loader_threads(shape), stages.loader_teams(shape)
    # A WGMMA into 128 registers needs 154.
    loader_registers = 160 if shape.uses_wgmma else 136
    tokens, heads = T.dynamic("tokens", T.int64), T.dynamic("heads")
    split_rows, splits = T.dynamic("split_rows, splits")
    latent_type, rope_type = keys.cache_parameters(quantized)
    prelude = l2.PRELUDE + panels.PRELUDE

    @T.prim_func
    def mla_attend(
        q: keys.heads_parameter("q", tokens, heads, dim),
        latent: latent_type(),
        rope: rope_type(),
        page_factor: T.int64,
        page_shift: T.int32,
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
        read_once: T.int32,
    ) -> None:
        with T.Kernel(ctas, threads=threads + stages.SCORER_THREADS, prelude=prelude) as cta:
            softmax.fast_exponentials()
            ring = stages.allocate(shape, quantized)
            items = Items(T.cast(tokens, T.int32), (heads + group - 1) // group, splits)
            pdl_wait(arch)
            if T.get_thread_binding() < threads:
                if arch == HOPPER:
                    T.set_max_nreg(loader_registers, 0)
                cache = keys.Cache(latent, rope, dim, (page_factor, page_shift), read_once != 0)
                picks = lists.Lists(indices, offsets, offset_words, cache.slots)
                sources = loaders.Sources(q, cache, picks, items, ctas)
                loader = loaders.start(ring, sources, join_team(threads // teams, teams), cta)
                _load_and_add(_Warp(loader, out, partials))
            else:
                if arch == HOPPER:
                    T.set_max_nreg(_REGISTERS - 2 * loader_registers, 1)
                ends = rows.Rows(statistics, sinks, has_sinks, scale)
                scorers.run(ring, items, ends, states, dim)

    return mla_attend


@dataclass(frozen=True)
class _Warp:
    """It has 16 heads of the output, and some of the columns that its team fetches."""

    loader: Loader
    out: Buffer
    partials: Buffer

    @property
    def head(self) -> Expr:
        return T.get_thread_binding() // 32 % self.loader.ring.shape.head_blocks * WARP_ROWS

    @property
    def panels(self) -> int:
        warps = self.loader.team.threads // 32
        return self.loader.share.panels * self.loader.ring.shape.head_blocks // warps

    @property
    def first_panel(self) -> Expr:
        part = self.loader.team.thread // 32 // self.loader.ring.shape.head_blocks
        return self.loader.share.first + part * self.panels

    def columns(self, stage: Expr) -> Tile:
        return self.loader.ring.tile(stage).panel(self.first_panel)


@T.macro
def _load_and_add(warp: _Warp) -> None:
    """The first turn round the ring only fills it."""
    loader, ring = warp.loader, warp.loader.ring
    values = T.alloc_local((warp.panels * PANEL // 2,), T.float32)
    stage, fetched, step = T.alloc_var(T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
    stage = 0
    fetched = 0
    step = 0
    mma.clear(values)
    while step < loader.sources.items.count:
        if fetched == ring.shape.stages:
            ring.scored(loader.team.index, stage).sync()
            step = ring.steps[loader.team.index, stage]
            _rescale(warp, values, stage)
        if step == KEYS:
            factors = ring.weights(stage).from_row(warp.head), warp.columns(stage).transpose()
            ring.cores.gemm(*factors, values, ring.shape.keys, add=True)
            ring.cores.wait(values)
        else:
            if step >= loader.sources.ctas:
                _write(warp, values, stage, step - loader.sources.ctas)
            mma.clear(values)
            # Or the compiler would clear them at every step, by selecting.
            ring.cores.wait(values)
        is_awaited = materialize(T.cast(loader.is_awaited, T.int32))
        if is_awaited != 0:
            loaders.refill(loader, stage, is_first=fetched == 0)
        stage = ring.after(stage)
        fetched = T.min(fetched + 1, ring.shape.stages)


@T.macro
def _rescale(warp: _Warp, values: Buffer, stage: Expr) -> None:
    table = warp.loader.ring.factors
    factors = [materialize(table[stage, warp.head + mma.own_row(half)]) for half in HALVES]
    if T.any_sync((factors[0] != 1) | (factors[1] != 1)) != 0:
        for octet in T.unroll(values.shape[0] // 4):
            for half in HALVES:
                for i in T.unroll(2):
                    values[register(half, octet, i)] *= factors[half]


@T.macro
def _write(warp: _Warp, values: Buffer, stage: Expr, item: Expr) -> None:
    ring, items, heads = warp.loader.ring, warp.loader.sources.items, warp.out.shape[1]
    query, split, group = map(materialize, items.decode(item))
    first_head, first_column = group * ring.shape.heads + warp.head, warp.first_panel * PANEL
    if items.splits == 1:
        staged = warp.columns(stage).from_row(warp.head)
        mma.store_global(ring.cores, values, staged, warp.out, (query, first_head, first_column))
    else:
        for half in HALVES:
            head = first_head + mma.own_row(half)
            if head < heads:
                row = materialize(query * heads + head)
                for octet in T.unroll(values.shape[0] // 4):
                    for i in T.vectorized(2):
                        column = first_column + tiles.own_column(octet, i)
                        warp.partials[row, split, column] = values[register(half, octet, i)]
