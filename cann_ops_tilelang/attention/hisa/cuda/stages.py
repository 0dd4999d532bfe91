"""Runs the indexer's stages on a GPU, a chunk of rows at a time, wherever the keys lie.

    plan the rows -> score blocks -> choose blocks -> score tokens -> select tokens -> long rows

With `candidate_topk`, the kernels of `candidates` take the long rows, right after the plan.

Only shapes decide what is launched: whatever depends on a window is in a kernel.
"""

from dataclasses import dataclass

from torch import Tensor

from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.hisa.cuda.plan import (
    CandidateShape,
    Chunk,
    Plan,
    QueueShape,
    Scratch,
    Sizes,
)
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    AFTER_BLOCKS,
    AFTER_OTHER,
    AFTER_PLAN,
    BLOCK_STAGE,
    TOKEN_STAGE,
)
from cann_ops_tilelang.attention.hisa.widening import Widths, widen

_STREAMING_CTAS_PER_SM = 2


# These two are built for every call, and a dataclass is built faster than a NamedTuple.
@dataclass(slots=True)
class Call:
    """A call's tensors. Any tensor of the right type stands for one that no kernel reads."""

    out: Tensor
    q: Tensor
    weights: Tensor
    window_start: Tensor  # not read with pages
    window_end: Tensor
    offsets: Tensor  # of the sequences in the keys, or with pages of the requests in the rows
    boundaries: Tensor | None  # `Scratch.boundaries`, where there are sequence offsets
    k: Tensor
    k_scale: Tensor
    means: Tensor  # not read unless a row may drop blocks
    mean_scales: Tensor
    block_table: Tensor | None
    scratch: Scratch
    per_request_rows: int = 0  # as in `plan_rows.ChunkWindows`


@dataclass(slots=True)
class _Queries:
    """A chunk's queries as the kernels take them: the call's own tensors, or widened copies."""

    q: Tensor
    weights: Tensor
    first_row: int  # of the chunk, in these tensors


@dataclass(frozen=True)
class Stages:
    """All that shapes and settings decide. A launcher caches it."""

    kernels: Kernels
    sms: int
    sizes: Sizes
    widths: Widths
    plan: Plan

    def run(self, call: Call) -> None:
        """`after` tells each kernel which one it follows. `shapes` says what that allows it."""
        plan = self.plan
        if not (self.widths.q or self.widths.weights):
            call.q, call.weights = as_aligned(call.q), as_aligned(call.weights)

        for chunk in plan.chunks:
            queries, after = self._queries(call, chunk), AFTER_PLAN
            if plan.estimating_step:
                self._estimating_step(call, chunk, queries)
                continue
            if not plan.fuses_plan:
                self._plan_rows(call, chunk)
            if plan.drops_blocks:
                if chunk.first_row == 0 and not self.sizes.paged:
                    self._pool_keys(call)
                    after = AFTER_OTHER
                self._score_blocks(call, chunk, queries, after)
                self._choose_blocks(call, chunk)
                after = AFTER_BLOCKS
            if plan.queues:
                self._score_lists(call, chunk, queries, plan.queues)
            if plan.candidates:
                self._candidates(call, chunk, queries, plan.candidates)
                after = AFTER_OTHER
            for round_index in range(chunk.rounds):
                if plan.fuses_plan and after == AFTER_PLAN:
                    self._plan_and_score(call, chunk, queries, TOKEN_STAGE)
                elif plan.drops_tokens:
                    self._score_tokens(call, chunk, queries, round_index, after)
                    after = AFTER_OTHER
                self._select_tokens(call, chunk, round_index, after)
                after = AFTER_OTHER
            if plan.long_group_rows and not plan.candidates:
                self._long_rows(call, chunk, queries)

    def _queries(self, call: Call, chunk: Chunk) -> _Queries:
        if not (self.widths.q or self.widths.weights):
            return _Queries(call.q, call.weights, chunk.first_row)
        rows = slice(chunk.first_row, chunk.first_row + chunk.rows)
        q = widen(call.q[rows], call.scratch.q_copy)
        return _Queries(q, widen(call.weights[rows], call.scratch.weights_copy), first_row=0)

    def _plan_rows(self, call: Call, chunk: Chunk) -> None:
        self.kernels.plan_rows(
            window_start=call.window_start,
            window_end=call.window_end,
            per_request_rows=call.per_request_rows,
            offsets=call.offsets,
            offset_count=self.sizes.offsets,
            max_keys=self.sizes.keys,
            first_row=chunk.first_row,
            rows=chunk.rows,
            group_rows=self.plan.group_rows,
            min_listed_rows=self.plan.min_listed_rows,
            max_short_keys=self.plan.max_short_keys,
            long_group_rows=self.plan.long_group_rows,
            table=call.scratch.table,
            boundaries=call.boundaries,
            counters=call.scratch.counters,
        )

    def _plan_and_score(
        self, call: Call, chunk: Chunk, queries: _Queries, stage: int, round_index: int = 0
    ) -> None:
        """`_plan_rows`, and a round of the first stage that scores, in one launch."""
        plan, scratch = self.plan, call.scratch
        self.kernels.plan_and_score(
            q=queries.q,
            weights=queries.weights,
            first_row=queries.first_row,
            k=call.means if stage == BLOCK_STAGE else call.k,
            k_scale=call.mean_scales if stage == BLOCK_STAGE else call.k_scale,
            block_table=call.block_table,
            chosen=scratch.chosen,
            scores=scratch.scores,
            ctas=self.sms,
            table=scratch.table,
            rows=chunk.rows,
            stage=stage,
            round_index=round_index,
            capacity=plan.capacity,
            min_pitch=plan.min_pitch,
            group_rows=plan.group_rows,
            context_lens=call.window_end,
            per_request_rows=call.per_request_rows,
            cu_seqlens_q=call.offsets,
            max_keys=self.sizes.keys,
            counters=scratch.counters,
            cache=call.k,
            stored_estimates=scratch.stored_estimates,
        )

    def _pool_keys(self, call: Call) -> None:
        self.kernels.pool_keys(
            k=call.k,
            k_scale=call.k_scale,
            boundaries=call.boundaries,
            boundary_count=self.sizes.offsets,
            means=call.means,
            mean_scales=call.mean_scales,
        )

    def _score_blocks(self, call: Call, chunk: Chunk, queries: _Queries, after: int) -> None:
        plan, scratch = self.plan, call.scratch
        if plan.fuses_plan:
            self._plan_and_score(call, chunk, queries, BLOCK_STAGE)
        elif plan.stripe_rows:
            self.kernels.score_stripes(
                q=queries.q,
                weights=queries.weights,
                first_row=queries.first_row,
                means=call.means,
                mean_scales=call.mean_scales,
                scores=scratch.scores,
                sms=self.sms,
                table=scratch.table,
                rows=chunk.rows,
                stripe_rows=plan.stripe_rows,
            )
        else:
            self.kernels.score_blocks(
                q=queries.q,
                weights=queries.weights,
                first_row=queries.first_row,
                k=call.means,
                k_scale=call.mean_scales,
                block_table=call.block_table,
                chosen=scratch.chosen,
                scores=scratch.scores,
                ctas=self.sms,
                table=scratch.table,
                rows=chunk.rows,
                stage=BLOCK_STAGE,
                round_index=0,
                capacity=plan.capacity,
                min_pitch=plan.min_pitch,
                group_rows=plan.group_rows,
                after=after,
            )

    def _choose_blocks(self, call: Call, chunk: Chunk) -> None:
        scratch = call.scratch
        if self.plan.few_rows:
            self.kernels.stream_blocks(
                table=scratch.table,
                rows=chunk.rows,
                scores=scratch.scores,
                chosen=scratch.chosen,
                after=AFTER_PLAN if self.plan.fuses_plan else AFTER_OTHER,
            )
        else:
            self.kernels.choose_blocks(
                table=scratch.table, rows=chunk.rows, scores=scratch.scores, chosen=scratch.chosen
            )

    def _score_lists(self, call: Call, chunk: Chunk, queries: _Queries, queues: QueueShape) -> None:
        """The token scores of the rows that have their keys in common with many others."""
        scratch = call.scratch
        self.kernels.route(
            table=scratch.table,
            rows=chunk.rows,
            min_listed_rows=self.plan.min_listed_rows,
            block_table=call.block_table,
            chosen=scratch.chosen,
            counters=scratch.counters,
            entries=scratch.queue_entries,
            queue_rows=queues.queue_rows,
            item_rows=queues.item_rows,
            regions=queues.regions,
        )
        self.kernels.score_lists(
            q=queries.q,
            weights=queries.weights,
            first_row=queries.first_row,
            k=call.k,
            k_scale=call.k_scale,
            scores=scratch.scores,
            sms=self.sms,
            counters=scratch.counters,
            entries=scratch.queue_entries,
            queue_rows=queues.queue_rows,
            item_rows=queues.item_rows,
            regions=queues.regions,
        )

    def _score_tokens(
        self, call: Call, chunk: Chunk, queries: _Queries, round_index: int, after: int
    ) -> None:
        """The token scores of the rows that `_score_lists` does not take."""
        plan, scratch = self.plan, call.scratch
        self.kernels.score_tokens(
            q=queries.q,
            weights=queries.weights,
            first_row=queries.first_row,
            k=call.k,
            k_scale=call.k_scale,
            block_table=call.block_table,
            chosen=scratch.chosen,
            scores=scratch.scores,
            ctas=self.sms,
            table=scratch.table,
            rows=chunk.rows,
            stage=TOKEN_STAGE,
            round_index=round_index,
            capacity=plan.capacity,
            min_pitch=plan.min_pitch,
            group_rows=plan.group_rows,
            after=after,
        )

    def _select_tokens(self, call: Call, chunk: Chunk, round_index: int, after: int) -> None:
        """The two streaming kernels are one program, built with a large CTA and a small one."""
        plan, scratch = self.plan, call.scratch
        if plan.few_rows:
            self.kernels.stream_few_rows(
                out=call.out,
                first_row=chunk.first_row,
                block_table=call.block_table,
                pages=call.k.shape[0],
                chosen=scratch.chosen,
                scores=scratch.scores,
                ctas=chunk.rows,
                table=scratch.table,
                rows=chunk.rows,
                stage=TOKEN_STAGE,
                round_index=round_index,
                capacity=plan.capacity,
                min_pitch=plan.min_pitch,
                group_rows=plan.group_rows,
                max_short_keys=plan.max_short_keys,
                after=after,
                splits=plan.splits,
                counters=scratch.counters,
                split_lists=scratch.split_lists,
            )
        elif plan.exact:
            self.kernels.stream_tokens(
                out=call.out,
                first_row=chunk.first_row,
                block_table=call.block_table,
                pages=call.k.shape[0],
                chosen=scratch.chosen,
                scores=scratch.scores,
                ctas=min(chunk.rows, _STREAMING_CTAS_PER_SM * self.sms),
                table=scratch.table,
                rows=chunk.rows,
                stage=TOKEN_STAGE,
                round_index=round_index,
                capacity=plan.capacity,
                min_pitch=plan.min_pitch,
                group_rows=plan.group_rows,
                max_short_keys=plan.max_short_keys,
                after=after,
                splits=plan.splits,
                counters=scratch.counters,
                split_lists=scratch.split_lists,
            )
        else:
            self.kernels.select_tokens(
                out=call.out,
                first_row=chunk.first_row,
                block_table=call.block_table,
                pages=call.k.shape[0],
                chosen=scratch.chosen,
                scores=scratch.scores,
                table=scratch.table,
                rows=chunk.rows,
            )

    def _long_rows(self, call: Call, chunk: Chunk, queries: _Queries) -> None:
        plan, scratch = self.plan, call.scratch
        self.kernels.long_rows(
            out=call.out,
            first_out_row=chunk.first_row,
            q=queries.q,
            weights=queries.weights,
            first_row=queries.first_row,
            k=call.k,
            k_scale=call.k_scale,
            block_table=call.block_table,
            chosen=scratch.chosen,
            scores=scratch.scores,
            ctas=self.sms,
            table=scratch.table,
            rows=chunk.rows,
            capacity=plan.capacity,
            group_rows=plan.long_group_rows,
            max_short_keys=plan.max_short_keys,
            counters=scratch.counters,
        )

    def _candidates(
        self, call: Call, chunk: Chunk, queries: _Queries, shape: CandidateShape
    ) -> None:
        kernels, scratch = self.kernels, call.scratch
        kernels.sum_queries(
            q=queries.q,
            weights=queries.weights,
            first_row=queries.first_row,
            table=scratch.table,
            rows=chunk.rows,
            summed_queries=scratch.summed_queries,
        )
        if shape.filter_rows:
            kernels.filter_keys(
                summed_queries=scratch.summed_queries,
                k=call.k,
                k_scale=call.k_scale,
                block_table=call.block_table,
                table=scratch.table,
                rows=chunk.rows,
                cta_rows=shape.filter_rows,
                shortlists=scratch.shortlists,
                container_ends=scratch.container_ends,
            )
        kernels.stored_rows(
            summed_queries=scratch.summed_queries,
            k=call.k,
            k_scale=call.k_scale,
            block_table=call.block_table,
            ctas=self.sms,
            table=scratch.table,
            rows=chunk.rows,
            group_rows=self.plan.long_group_rows,
            counters=scratch.counters,
            capacity=shape.capacity,
            stored_estimates=scratch.stored_estimates,
            shortlists=scratch.shortlists,
            container_ends=scratch.container_ends,
        )
        kernels.rescore(
            out=call.out,
            first_out_row=chunk.first_row,
            q=queries.q,
            weights=queries.weights,
            first_row=queries.first_row,
            summed_queries=scratch.summed_queries,
            k=call.k,
            k_scale=call.k_scale,
            block_table=call.block_table,
            table=scratch.table,
            rows=chunk.rows,
            shortlists=scratch.shortlists,
            container_ends=scratch.container_ends,
            rescored=scratch.rescored,
            splits=shape.rescore_splits,
            counters=scratch.counters,
        )

    def _estimating_step(self, call: Call, chunk: Chunk, queries: _Queries) -> None:
        plan, scratch = self.plan, call.scratch
        for round_index in range(chunk.rounds):
            self._plan_and_score(call, chunk, queries, TOKEN_STAGE, round_index)
            self.kernels.pick_step(
                out=call.out,
                block_table=call.block_table,
                pages=call.k.shape[0],
                scores=scratch.scores,
                stored_estimates=scratch.stored_estimates,
                table=scratch.table,
                round_index=round_index,
                capacity=plan.capacity,
                group_rows=plan.group_rows,
                split_count=plan.splits,
                counters=scratch.counters,
                split_lists=scratch.split_lists,
            )
