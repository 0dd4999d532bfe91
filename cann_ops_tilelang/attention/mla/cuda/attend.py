"""The forward pass: persistent, warp-specialised CTAs stream each list's keys past some heads.

    S = Q K^T        P = softmax(scale * S)        out = P V

Q is a group of one query's heads, K has the rows that the query lists in one cache or in two
(`walk.py`), and V is K's first 512 columns. A tile of keys goes round a ring of stages in shared
memory (`stages.py`):

          PV warps                         QK warps                         PV warps
        `producer.py`                    `qk_warps.py`                    `pv_warps.py`

    .-> gather K by cp.async,  -filled->  S = Q K^T,           -scored->  O = rescale * O + P V --.
    |   and dequantise FP8                online softmax,                                         |
    |                                     P to shared memory                                      |
    '---------------------------------- the stage is free again ----------------------------------'

The four QK warps hold Q in registers, which leaves shared memory to up to three stages of keys. The
PV warps hold O in registers, each some of its columns. They are the last to read a stage, so they
are also its producer.

With split-KV, O and the softmax's statistics go to scratch, and `combine.py` finishes them.

For up to 16 heads on Hopper, the same program has another body, which is in `few_heads/`.
"""

from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, hoisting, l2, lists, panels, softmax
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._cuda.primitives import Expr, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cuda import (
    keys,
    plan,
    pv_warps,
    qk_warps,
    row_stats,
    stages,
    walk,
)
from cann_ops_tilelang.attention.mla.cuda.few_heads import main_loop
from cann_ops_tilelang.attention.mla.cuda.few_heads.shape import THREADS
from cann_ops_tilelang.attention.mla.cuda.producer import Sources, start_producer
from cann_ops_tilelang.attention.mla.cuda.stages import QK_THREADS, WorkItems
from cann_ops_tilelang.attention.mla.cuda.walk import TiledLists
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, CacheFormat

# On Hopper a CTA has two warpgroups of PV warps and one of QK warps. One thread of each of the
# three has this many registers in all.
_REGISTERS = 504
# A WGMMA whose accumulator takes 128 registers needs 154 in all.
_PV_REGISTERS = 160


def attend_program(
    rows: int, dim: int, cache_format: CacheFormat, has_extra: bool, arch: str
) -> Program:
    """A group has up to `rows` heads. Only with `has_extra` is the second list read."""
    shape, has_few_heads = plan.forward_shape(rows, arch), plan.has_few_heads(rows, arch)
    threads = THREADS if has_few_heads else stages.pv_threads(shape) + QK_THREADS
    tokens, heads = T.dynamic("tokens", T.int64), T.dynamic("heads")
    split_rows, splits = T.dynamic("split_rows, splits")
    latent_type, rope_type = keys.cache_parameters(cache_format)
    extra_type, _ = keys.cache_parameters(cache_format, "extra_")
    prelude = l2.PRELUDE + panels.PRELUDE + keys.PRELUDE + walk.PRELUDE + hoisting.PRELUDE
    prelude += main_loop.PRELUDE

    @T.prim_func
    def mla_attend(
        q: keys.heads_parameter("q", tokens, heads),
        q_rope: keys.heads_parameter("q_rope", tokens, heads),
        latent: latent_type(),
        rope: rope_type(),
        page_factor: T.int64,
        page_shift: T.int32,
        indices: lists.indices_parameter(tokens),
        offsets: lists.offsets_parameter(),
        words_per_offset: T.int32,
        extra_kv: extra_type(),
        extra_page_factor: T.int64,
        extra_page_shift: T.int32,
        extra_indices: lists.indices_parameter(tokens, "extra_"),
        first_tiles: T.int32,
        tiles: T.int32,
        kv_scale: T.float32,
        sinks: row_stats.sinks_parameter(),
        has_sinks: T.int32,
        scale: T.float32,
        out: T.Tensor((tokens, heads, LATENT_DIM), T.bfloat16),
        statistics: row_stats.statistics_parameter(tokens, heads),
        partial_out: T.Tensor((split_rows, splits, LATENT_DIM), T.float32),
        partial_stats: T.Tensor((split_rows, splits, 2), T.float32),
        group_heads: T.int32,
        groups: T.int32,
        ctas: T.int32,
        read_once: T.int32,
    ) -> None:
        with T.Kernel(ctas, threads=threads, prelude=prelude) as cta:
            softmax.fast_exponentials()
            cache_of = partial(
                keys.Cache, cache_format, dim=dim, read_once=read_once != 0, scale=kv_scale
            )
            cache = cache_of(latent, rope, page_factor=page_factor, page_shift=page_shift)
            extra = cache_of(
                extra_kv, extra_kv, page_factor=extra_page_factor, page_shift=extra_page_shift
            )
            key_lists = TiledLists(
                first=lists.Lists(indices, offsets, words_per_offset, cache.slot_count),
                extra=lists.Lists(extra_indices, None, 0, extra.slot_count) if has_extra else None,
                first_tiles=first_tiles,
                tiles=tiles,
                keys=shape.keys,
            )
            items = WorkItems(T.cast(tokens, T.int32), heads, group_heads, groups, splits)
            queries = keys.Heads(q, q_rope, dim)
            sources = Sources(queries, cache, extra if has_extra else None, key_lists, items, ctas)
            params = row_stats.SoftmaxParams(statistics, sinks, has_sinks, scale)
            results = row_stats.Results(params, out, partial_out, partial_stats)
            if has_few_heads:
                main_loop.run(sources, results, rows, cta)
            else:
                _run_specialised(sources, results, shape, cta, arch)

    return mla_attend


@T.macro
def _run_specialised(
    sources: Sources, results: row_stats.Results, shape: plan.Shape, cta: Expr, arch: str
) -> None:
    pv_threads, teams = stages.pv_threads(shape), stages.pv_teams(shape)
    ring = stages.allocate(shape, sources.cache.format, arch)
    pdl_wait(arch)
    if T.get_thread_binding() < pv_threads:
        if arch == HOPPER:
            T.set_max_nreg(_PV_REGISTERS, 0)
        producer = start_producer(ring, sources, join_team(pv_threads // teams, teams), cta)
        pv_warps.run(producer, results.out, results.partial_out)
    else:
        if arch == HOPPER:
            T.set_max_nreg(_REGISTERS - 2 * _PV_REGISTERS, 1)
        qk_warps.run(ring, sources.items, results, sources.q.dim)
