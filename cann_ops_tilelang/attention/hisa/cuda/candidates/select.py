"""Cuts a row's shortlist to its candidates, and those to its picks.

    candidates = the best candidate_topk entries by their estimates
    picks      = the best topk_tokens of those by their scores, ascending

Both are radix selects in registers. The entries ascend by position, so ties go to the lower one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, warp_index
from cann_ops_tilelang._cuda.topk import radix_select
from cann_ops_tilelang._cuda.topk.radix_select import BF16_DIGITS, FP32_DIGITS
from cann_ops_tilelang._cuda.topk.shapes import WARP_COLUMNS
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import ESTIMATE, SCORE
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output, value_of


@dataclass(frozen=True)
class Shortlist:
    """This CTA's, in shared memory or in the workspace."""

    fields: Buffer  # [lists, fields, capacity], FP32
    index: Expr

    @property
    def capacity(self) -> int:
        return int(self.fields.shape[2])

    def get(self, field: int, entry: Expr) -> Expr:
        return self.fields[self.index, field, entry]


@T.macro
def allocate_shortlist(workspace: Buffer, fields: int, shared: bool) -> Shortlist:
    if shared:
        shortlist = T.alloc_shared((1, fields, workspace.shape[2]), T.float32)
    return Shortlist(shortlist, 0) if shared else Shortlist(workspace, T.get_block_binding())


@T.macro
def write_picks(
    output: Output,
    shortlist: Shortlist,
    length: Expr,
    column_of: Callable[[Expr], Expr],
    picks: Buffer,
    threads: int,
) -> None:
    """The whole CTA calls this, after a barrier. `column_of` gives an entry's column in the row.

    `picks` is shared memory for `[1, topk_tokens]` entries.
    """
    settings, topk = output.window.settings, output.window.settings.topk_tokens
    packs = ceil_div(shortlist.capacity, threads * 32)
    planes = T.alloc_local((packs, 32), T.uint32)
    candidates = T.alloc_local((packs,), T.uint32)
    live_warps = materialize(T.ceildiv(length, packs * WARP_COLUMNS))
    if warp_index() < live_warps:
        by_score = radix_select.Selection(
            topk=topk,
            digits=FP32_DIGITS,
            warps=threads // 32,
            live_warps=live_warps,
            low_latency=packs == 1,
        )
        by_estimate = replace(by_score, topk=settings.candidate_topk, digits=BF16_DIGITS)
        radix_select.load(planes, lambda entry: shortlist.get(ESTIMATE, entry), length, FP32_DIGITS)
        radix_select.best_set(candidates, planes, length, by_estimate)
        radix_select.load(planes, lambda entry: shortlist.get(SCORE, entry), length, FP32_DIGITS)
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
