"""Runs the indexer's stages on a GPU, a chunk of rows at a time, wherever the keys lie."""

from dataclasses import dataclass
from types import SimpleNamespace

from torch import Tensor

from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.hisa.cuda.plan import Plan, Schedule, Scratch, Sizes
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    AFTER_BLOCKS,
    AFTER_OTHER,
    AFTER_PLAN,
    BLOCK_STAGE,
    TOKEN_STAGE,
)
from cann_ops_tilelang.attention.hisa.widening import Widths, widen

_SIEVES_PER_SM = 2


@dataclass(frozen=True)
class Stages:
    """All that shapes and settings decide."""

    kernels: SimpleNamespace
    sms: int
    sizes: Sizes
    widths: Widths
    schedule: Schedule
    plan: Plan

    def allocate(self, like: Tensor) -> Scratch:
        return self.plan.workspace.allocate(like)

    def run(
        self,
        out: Tensor,
        q: Tensor,
        weights: Tensor,
        windows: tuple[Tensor, Tensor, Tensor],
        keys: tuple[Tensor, Tensor],
        means: tuple[Tensor, Tensor],
        block_table: Tensor,
        scratch: Scratch,
    ) -> None:
        """`windows` is the starts, ends and offsets. `keys` and `means` have their factors."""
        kernels, plan, sizes, sms = self.kernels, self.plan, self.sizes, self.sms
        table, boundaries, part_lists, counters, slots, chosen, scores = scratch[:7]
        as_given = (
            None if self.widths.q or self.widths.weights else (as_aligned(q), as_aligned(weights))
        )
        listed_rows = self.schedule.listed_rows if plan.queue else 0
        lengths = *windows, sizes.offsets, sizes.keys
        planning = plan.run_rows, listed_rows, table, boundaries, counters
        own_plan = *windows[1:], sizes.keys, counters, keys[0]
        room = plan.room, plan.least_pitch, plan.run_rows
        scoring = block_table, chosen, scores, sms
        selection = block_table, keys[0].shape[0], chosen, scores

        for first_row, rows, rounds in plan.chunks:
            if as_given is None:
                part = slice(first_row, first_row + rows)
                queries = (
                    widen(q[part], scratch.q_copy),
                    widen(weights[part], scratch.weights_copy),
                    0,
                )
            else:
                queries = *as_given, first_row
            chunk, after = (table, rows), AFTER_PLAN
            if not plan.decodes:
                kernels.plan_rows(*lengths, first_row, rows, *planning)

            if plan.drops_blocks:
                if first_row == 0 and not sizes.paged:
                    kernels.pool_keys(*keys, boundaries, sizes.offsets, *means)
                    after = AFTER_OTHER
                blocks = *queries, *means, *scoring, *chunk, BLOCK_STAGE, 0, *room
                if plan.decodes:
                    kernels.plan_and_score(*blocks, *own_plan)
                elif plan.stripe_rows:
                    kernels.score_stripes(*queries, *means, scores, sms, *chunk, plan.stripe_rows)
                else:
                    kernels.score_blocks(*blocks, after)
                if plan.few_rows:
                    after = AFTER_PLAN if plan.decodes else AFTER_OTHER
                    kernels.sift_blocks(*chunk, scores, chosen, after)
                else:
                    kernels.choose_blocks(*chunk, scores, chosen)
                after = AFTER_BLOCKS
            if plan.queue:
                queue = counters, slots, *plan.queue
                kernels.route(*chunk, listed_rows, block_table, chosen, *queue)
                kernels.score_lists(*queries, *keys, scores, sms, *queue)

            for number in range(rounds):
                this_round = *chunk, TOKEN_STAGE, number, *room
                if plan.decodes and after == AFTER_PLAN:
                    kernels.plan_and_score(*queries, *keys, *scoring, *this_round, *own_plan)
                elif plan.drops_tokens:
                    kernels.score_tokens(*queries, *keys, *scoring, *this_round, after)
                    after = AFTER_OTHER
                if plan.few_rows or plan.exact:
                    sift = kernels.sift_few_rows if plan.few_rows else kernels.sift_tokens
                    sifting = min(rows, _SIEVES_PER_SM * sms), *this_round, after
                    sift(out, first_row, *selection, *sifting, plan.row_parts, counters, part_lists)
                    after = AFTER_OTHER
                else:
                    kernels.select_tokens(out, first_row, *selection, *chunk)
