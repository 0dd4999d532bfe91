"""Selects each row's best tokens like `select_tokens`, but writes their slots in the cache.

    out[row] = block_table[request, positions // page_size] * page_size + positions % page_size

Padding, and a token whose page is outside the cache, give -1.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    as_type,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.topk.streaming import BEST, CAPACITY, LIST, signed
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.plan import ORIGIN, PAGES, BlockSize, plan_type
from cann_ops_tilelang.attention.hisa.ascend.select_splits import partials_type
from cann_ops_tilelang.attention.hisa.ascend.select_tokens import ScoredRows, Selector, picks_type


@T.macro
def _look_up(
    slots: Buffer, selector: Selector, row: Scalar, block_table: Buffer, page_count: Scalar
) -> None:
    """Translate the selector's picks into `slots`.

    The top-k has finished with its list, so that holds the request's pages, `CAPACITY` at a time.
    """
    plan, entries, block = selector.scored.plan, selector.topk.list.columns, selector.block
    registers = T.ceildiv(selector.topk_tokens, LANES)
    visible = materialize(plan[PAGES, row])  # a row that sees nothing may have no request
    first = T.alloc_var("int32")
    first = 0
    with on_pipe("V", BEST), T.SimdVF():
        for i in hardware_loop(registers):
            S.vsts(slots[i * LANES], S.vdup(-1, "int32"))

    while first < visible:
        count = materialize(T.min(CAPACITY, visible - first))
        with on_pipe("MTE2", LIST):
            T.copy(block_table[plan[ORIGIN, row], first : first + count], entries[:count])
        with on_pipe("V", LIST, BEST), T.SimdVF():
            for i in hardware_loop(registers):
                # Unsigned, the padding is past the last entry, and a page of -1 past the last page.
                position = S.vld(selector.picks[i * LANES])
                entry = as_type(S.vadds(S.vshrs(position, block.shift), -first), "uint32")
                is_here = S.vcmps(entry, T.cast(count, "uint32"), op="lt")
                page = S.vgather2(entries[0], entry, is_here)
                is_cached = S.vcmps(
                    as_type(page, "uint32"), T.cast(page_count, "uint32"), is_here, "lt"
                )
                slot = S.vadd(S.vshls(page, block.shift), block.remainder(position))
                S.vsts(slots[i * LANES], slot, is_cached)
        first = first + CAPACITY


@functools.cache
def select_slots(search: str, cores: int) -> Program:
    rows, width, block_topk, topk_tokens = T.dynamic("rows, width, block_topk, topk_tokens")
    requests, table_width = T.dynamic("requests, table_width")

    @T.prim_func
    def hisa_select_slots(
        out: picks_type(rows, topk_tokens),
        partials: partials_type(),
        max_splits: T.int32,
        scores: T.Tensor((rows, width), "float32"),
        plan: plan_type(rows),
        kept_blocks: T.Tensor((rows, block_topk), "int32"),
        page_size: T.int32,
        page_bits: T.int32,
        block_table: T.Tensor((requests, table_width), "int32"),
        page_count: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            scored = ScoredRows(partials, max_splits, scores, plan, kept_blocks)
            selector = Selector(scored, BlockSize(page_size, page_bits), topk_tokens, search)
            slots = signed(selector.topk.best.ranks)
            for turn in T.serial(share(rows, core, cores)):
                row = turn * cores + core
                selector.pick(row)
                _look_up(slots, selector, row, block_table, page_count)
                with on_pipe("MTE3", BEST):
                    T.copy(slots[:topk_tokens], out[row, :])

    return hisa_select_slots
