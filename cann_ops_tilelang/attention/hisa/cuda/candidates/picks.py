"""Cuts a row's shortlist to its candidates, and those to its picks.

    candidates = the best candidate_topk entries by their estimates
    picks      = the best topk_tokens of those by their scores, ascending

Both are radix selects in registers. The entries ascend by position, so ties go to the lower one.
"""

from collections.abc import Callable
from functools import partial

import tilelang.language as T

from cann_ops_tilelang._cuda import hoisting
from cann_ops_tilelang._cuda.primitives import Expr, materialize, popcount, warp_index
from cann_ops_tilelang._cuda.topk import radix, radix_select
from cann_ops_tilelang._cuda.topk.radix_select import FP32_DIGITS
from cann_ops_tilelang._cuda.topk.shapes import WARP_COLUMNS
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import ESTIMATE, SCORE, list_capacity
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output, value_of

PRELUDE = radix.PRELUDE + hoisting.PRELUDE


@T.macro
def write(
    output: Output,
    field_of: Callable[[Expr, Expr], Expr],
    length: Expr,
    column_of: Callable[[Expr], Expr],
    threads: int,
) -> None:
    """The whole CTA calls this, after a barrier.

    `field_of(field, entry)` is an entry's estimate or score, in FP32, and `column_of(entry)` its
    column in the row.
    """
    settings, topk = output.window.settings, output.window.settings.topk_tokens
    packs = ceil_div(list_capacity(settings.candidates), threads * 32)
    picks = T.alloc_shared((topk,), T.int32)
    planes = T.alloc_local((packs, 32), T.uint32)
    members = T.alloc_local((packs,), T.uint32)
    field, place = T.alloc_var(T.int32), T.alloc_var(T.int32)
    live_warps = materialize(T.ceildiv(length, packs * WARP_COLUMNS))
    own_first = T.get_thread_binding() * (packs * 32)
    if warp_index() < live_warps:
        for pack in T.unroll(packs):
            members[pack] = radix.column_range(own_first + pack * 32, 0, length)
        # A loop, as a short call spends most of a radix select in fetching its instructions.
        field = ESTIMATE
        while field <= hoisting.opaque(SCORE):
            selection = radix_select.Selection(
                topk=T.Select(field == ESTIMATE, settings.candidates, topk),
                digits=FP32_DIGITS,
                warps=threads // 32,
                live_warps=live_warps,
                upper_half=field == ESTIMATE,
            )
            radix_select.load(planes, partial(field_of, field), length, FP32_DIGITS)
            radix_select.keep_best(members, place, planes, selection)
            field += 1
        for pack in T.unroll(packs):
            place += popcount(members[pack])
        for pack in tuple(reversed(range(packs))):
            while members[pack] != 0:
                place -= 1
                picks[place] = own_first + pack * 32 + radix.pop_highest(members[pack])
    T.sync_threads()

    # The loads of a few picks overlap. Threads past the end repeat the last one.
    batch = min(ceil_div(topk, threads), 8)
    for first in T.serial(0, topk, batch * threads):
        positions = [first + i * threads + T.get_thread_binding() for i in range(batch)]
        entries = [materialize(picks[T.min(position, topk - 1)]) for position in positions]
        columns = [materialize(column_of(entry)) for entry in entries]
        values = [value_of(output, column) for column in columns]
        for position, value in zip(positions, values, strict=True):
            if position < topk:
                output.out[output.out_row, position] = output.final(value)
