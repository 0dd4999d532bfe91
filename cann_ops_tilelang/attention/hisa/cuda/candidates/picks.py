"""Cuts a row's shortlist to its candidates, and those to its picks.

    candidates = the best candidate_topk entries by their estimates
    picks      = the best topk_tokens of those by their scores, ascending

Both are radix selects in registers. The entries ascend by position, so ties go to the lower one.
"""

from collections.abc import Callable
from dataclasses import replace

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, warp_index
from cann_ops_tilelang._cuda.topk import radix_select
from cann_ops_tilelang._cuda.topk.radix_select import BF16_DIGITS, FP32_DIGITS
from cann_ops_tilelang._cuda.topk.shapes import WARP_COLUMNS
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import ESTIMATE, SCORE
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output, value_of


@T.macro
def write(
    output: Output,
    rescored: Buffer,
    index: Expr,
    length: Expr,
    column_of: Callable[[Expr], Expr],
    threads: int,
) -> None:
    """The whole CTA calls this, after a barrier. `column_of` gives an entry's column in the row.

    `rescored[index, field, entry]` has the scores, and the estimates as FP32.
    """
    settings, topk = output.window.settings, output.window.settings.topk_tokens
    packs = ceil_div(int(rescored.shape[2]), threads * 32)
    picks = T.alloc_shared((1, topk), T.int32)
    planes = T.alloc_local((packs, 32), T.uint32)
    candidates = T.alloc_local((packs,), T.uint32)
    live_warps = materialize(T.ceildiv(length, packs * WARP_COLUMNS))
    if warp_index() < live_warps:
        by_score = radix_select.Selection(
            topk, FP32_DIGITS, threads // 32, live_warps, low_latency=packs == 1
        )
        by_estimate = replace(by_score, topk=settings.candidates, digits=BF16_DIGITS)
        # The estimates are already rounded.
        radix_select.load(planes, lambda e: rescored[index, ESTIMATE, e], length, FP32_DIGITS)
        radix_select.best_set(candidates, planes, length, by_estimate)
        radix_select.load(planes, lambda e: rescored[index, SCORE, e], length, FP32_DIGITS)
        radix_select.select(picks, planes, 0, length, lambda entry: entry, by_score, candidates)
    T.sync_threads()

    # The loads of a few picks overlap. Threads past the end repeat the last one.
    batch = min(ceil_div(topk, threads), 8)
    for first in T.serial(0, topk, batch * threads):
        positions = [first + i * threads + T.get_thread_binding() for i in range(batch)]
        entries = [materialize(picks[0, T.min(position, topk - 1)]) for position in positions]
        columns = [materialize(column_of(entry)) for entry in entries]
        values = [value_of(output, column) for column in columns]
        for position, value in zip(positions, values, strict=True):
            if position < topk:
                output.out[output.out_row, position] = output.final(value)
