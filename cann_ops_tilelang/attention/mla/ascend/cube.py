"""The cube core's two GEMMs: `S = Q K^T` for one tile, and then `P V` for the tile before it."""

import tilelang.ascend.language as T
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_major_k_layout, make_ascend_major_mn_layout

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, materialize, on_pipe
from cann_ops_tilelang._ascend.sparse.keys import KEYS_READY
from cann_ops_tilelang._ascend.sparse.operands import PANEL, Accumulators, columns_of, keep_order
from cann_ops_tilelang._ascend.sparse.steps import Step
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM

from .exchange import (
    PANELS,
    PROBS_READY,
    SCORES_FREE,
    SCORES_READY,
    SUM_STAGES,
    SUMS_FREE,
    SUMS_READY,
    Exchange,
)
from .plan import TILE

_L0_STAGES = 2
# Mutexes: one for each panel of the queries and of the sums, and each stage of L0A and L0B.
_QUERIES, _SUMS, _OPERANDS, _PROBS, _SCORES = range(0, 25, PANELS + 1)


class CubeCore:
    depth = 2

    def __init__(self, q: Buffer, exchange: Exchange, group: int) -> None:
        self.q, self.exchange, self.group = q, exchange, group
        self.has_rope = int(q.shape[2]) > LATENT_DIM
        self.q_latent = T.alloc_l1((PANELS, group, PANEL), "bfloat16")
        self.q_rope = T.alloc_l1((1, group, ROPE_DIM), "bfloat16")
        self.queries = T.alloc_l0a((_L0_STAGES, group, PANEL), "bfloat16")
        self.probs = T.alloc_l0a((group, TILE), "bfloat16")
        self.keys = T.alloc_l0b((_L0_STAGES, TILE, PANEL), "bfloat16")
        self.values = T.view(self.keys, (_L0_STAGES, TILE, PANEL))
        self.scores = Accumulators(1, group, TILE)
        self.sums = Accumulators(PANELS, group, PANEL)
        self.gemms = T.alloc_var("int32")  # how many have been issued
        by_depth = self.q_latent, self.q_rope, self.queries, self.probs, self.keys
        layouts = {each: make_ascend_major_k_layout(each) for each in by_depth}
        T.annotate_layout(layouts | {self.values: make_ascend_major_mn_layout(self.values)})

    @inline
    def start(self) -> None:
        """Rows past the last head are multiplied too, and must not hold another kernel's NaN."""
        self.gemms[0] = 0
        for panel in T.serial(PANELS):
            T.clear(self.q_latent[panel, :, :])
        T.clear(self.q_rope[0, :, :])
        T.ascend_pipe_barrier("PIPE_ALL")

    def end(self) -> None:
        SCORES_FREE.wait()
        for _ in range(SUM_STAGES):
            SUMS_FREE.wait()

    @inline
    def visit(self, scored: Step, summed: Step) -> None:
        if scored.has_keys:
            if scored.item != summed.item:
                self._load_queries(scored)
            self._score(scored)
        if summed.has_keys:
            self._sum(summed)

    @inline
    def _load_queries(self, step: Step) -> None:
        query, first = (
            materialize(step.items.query(step.item)),
            step.items.group(step.item) * self.group,
        )
        count = materialize(T.min(self.group, self.q.shape[1] - first))
        heads = slice(first, first + count)
        for panel in T.serial(PANELS):
            with on_pipe("MTE2", _QUERIES + panel):
                T.copy(self.q[query, heads, columns_of(panel)], self.q_latent[panel, :count, :])
        if self.has_rope:
            with on_pipe("MTE2", _QUERIES + PANELS):
                T.copy(self.q[query, heads, LATENT_DIM:], self.q_rope[0, :count, :])

    @property
    def _stage(self) -> Scalar:
        """The stage of L0A and L0B that the next GEMM uses."""
        return self.gemms[0] % _L0_STAGES

    @inline
    def _score(self, step: Step) -> None:
        KEYS_READY.wait()
        for panel in T.serial(PANELS):
            self._add_scores(step, self.q_latent, self.exchange.latent, panel, panel)
        if self.has_rope:
            self._add_scores(step, self.q_rope, self.exchange.rope, 0, PANELS)
        with on_pipe("FIX", _SCORES):
            SCORES_FREE.wait()
            self.scores.deal_out(0, self.exchange.scores, 0)
            SCORES_READY.post()

    @inline
    def _add_scores(
        self, step: Step, queries: Buffer, keys: Buffer, panel: Scalar, earlier: Scalar
    ) -> None:
        """Accumulate one panel's share of the scores. `earlier` panels have added theirs."""
        depth = int(queries.shape[2])
        with on_pipe("MTE1", _OPERANDS + self._stage, _QUERIES + earlier):
            T.copy(
                keys[step.key_stage, :, columns_of(panel, depth)], self.keys[self._stage, :, :depth]
            )
            T.copy(queries[panel, :, :], self.queries[self._stage, :, :depth])
        with on_pipe("M", _OPERANDS + self._stage, _SCORES):
            keep_order(self.group, TILE)
            T.gemm(
                self.queries[self._stage, :, :depth],
                self.keys[self._stage, :, :depth],
                self.scores.whole[0, :, :],
                transpose_B=True,
                clear_accum=earlier == 0,
            )
        self.gemms[0] += 1

    @inline
    def _sum(self, step: Step) -> None:
        latent, values = self.exchange.latent, self.values
        with on_pipe("MTE1", _PROBS):
            PROBS_READY.wait()
            T.copy(self.exchange.probs[step.key_stage, : self.group, :], self.probs)
        for panel in T.serial(PANELS):
            with on_pipe("MTE1", _OPERANDS + self._stage):
                T.copy(latent[step.key_stage, :, columns_of(panel)], values[self._stage, :, :])
            with on_pipe("M", _OPERANDS + self._stage, _PROBS, _SUMS + panel):
                T.gemm(
                    self.probs,
                    values[self._stage, :, :],
                    self.sums.whole[panel, :, :],
                    clear_accum=True,
                )
            self.gemms[0] += 1
            with on_pipe("FIX", _SUMS + panel):
                SUMS_FREE.wait()
                self.sums.deal_out(panel, self.exchange.sums, panel % SUM_STAGES)
                SUMS_READY.post()
