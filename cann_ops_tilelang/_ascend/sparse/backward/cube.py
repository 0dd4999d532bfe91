"""The cube core's GEMMs: S and dP for one tile, and then dQ and dK for the tile before it."""

from collections.abc import Sequence

import tilelang.ascend.language as T
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_major_k_layout, make_ascend_major_mn_layout

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, materialize, on_pipe
from cann_ops_tilelang._ascend.sparse.keys import KEYS_READY
from cann_ops_tilelang._ascend.sparse.operands import (
    FREE_MUTEX,
    PANEL,
    Accumulators,
    Queries,
    columns_of,
    for_each_panel,
    keep_order,
)
from cann_ops_tilelang._ascend.sparse.steps import Step
from cann_ops_tilelang._sizes import ceil_div

from .exchange import (
    GRAD_KEYS_FREE,
    GRAD_KEYS_READY,
    GRAD_Q_FREE,
    GRAD_Q_READY,
    GRAD_SCORES_FREE,
    GRAD_SCORES_READY,
    GROUP,
    KEYS_FREE,
    SCORES_FREE,
    SCORES_READY,
    TILE,
    Exchange,
)

_RIGHT_STAGES, _GRAD_KEY_STAGES = 4, 2
# Mutexes, one for each stage of a buffer.
_RIGHT, _LEFT, _GRAD_KEYS = FREE_MUTEX, FREE_MUTEX + _RIGHT_STAGES, FREE_MUTEX + _RIGHT_STAGES + 2
_SCORES, _GRAD_SCORES, _GRAD_Q = (_GRAD_KEYS + _GRAD_KEY_STAGES + i for i in range(3))


class CubeCore:
    """`grad_out` must be as wide as all whole panels of the keys."""

    depth = 2

    def __init__(
        self, exchange: Exchange, q: Sequence[Buffer], grad_out: Buffer | None, cores: int
    ) -> None:
        self.exchange, self.dim, self.has_values = exchange, exchange.dim, grad_out is not None
        self.queries = Queries(GROUP, q if grad_out is None else [*q, grad_out], cores)
        self.left = T.alloc_l0a((2, GROUP, PANEL), "bfloat16")  # a panel of Q, and one of dO
        self.x = T.alloc_l0a((GROUP, TILE), "bfloat16")
        self.transposed = T.alloc_l0a((2, GROUP, TILE), "bfloat16")  # X^T and Y^T
        # A GEMM sums over the columns of `right`, or over the rows of its other view.
        self.right = T.alloc_l0b((_RIGHT_STAGES, TILE, PANEL), "bfloat16")
        self.right_by_rows = T.view(self.right, (_RIGHT_STAGES, TILE, PANEL))
        self.loads = T.alloc_var("int32")  # how many have gone to `right`
        self.scores = Accumulators(2, GROUP, TILE)
        self.grad_q = Accumulators(ceil_div(self.dim, PANEL), GROUP, PANEL)
        self.grad_keys = Accumulators(_GRAD_KEY_STAGES, TILE, PANEL)
        T.annotate_layout(
            {each: make_ascend_major_k_layout(each) for each in (self.left, self.x, self.right)}
            | {x: make_ascend_major_mn_layout(x) for x in (self.transposed, self.right_by_rows)}
        )

    @inline
    def start(self) -> None:
        self.loads[0] = 0
        GRAD_SCORES_FREE.post()

    def end(self) -> None:
        for semaphore in (SCORES_FREE, GRAD_Q_FREE, GRAD_KEYS_FREE):
            semaphore.wait()

    @inline
    def visit(self, scored: Step, summed: Step) -> None:
        if scored.has_keys:
            if scored.item != summed.item:
                self.queries.load(scored)
            self._score(scored)
        if summed.has_keys:
            self._load_grad_scores()
        if self.exchange.wanted.queries:
            self._sum_queries(summed)
        if summed.has_keys:
            KEYS_FREE.post()
            if self.exchange.wanted.keys:
                self._sum_keys(summed)

    @property
    def _stage(self) -> Scalar:
        """The stage of `right` that was loaded last."""
        return self.loads[0] % _RIGHT_STAGES

    @inline
    def _load_right(self, source: Buffer, view: Buffer, width: int) -> None:
        self.loads[0] += 1
        with on_pipe("MTE1", _RIGHT + self._stage):
            T.copy(source, view[self._stage, :, :width])

    @inline
    def _score(self, step: Step) -> None:
        KEYS_READY.wait()
        with self.queries.in_use(step) as stage:
            for_each_panel(self.dim, self._add_scores, step, stage)
        with on_pipe("FIX", _SCORES):
            SCORES_FREE.wait()
            for i in tuple(range(1 + self.has_values)):
                self.scores.deal_out(i, self.exchange.scores, i)
            SCORES_READY.post()

    @inline
    def _add_scores(self, panel: Scalar, width: int, step: Step, stage: Scalar) -> None:
        """S and dP share the panel of keys."""
        keys = self.exchange.keys
        self._load_right(keys[step.key_stage, :, columns_of(panel, width)], self.right, width)
        for i in tuple(range(self._terms(width))):
            with on_pipe("MTE1", _LEFT + i):
                T.copy(self._rows(stage, i, panel, width), self.left[i, :, :width])
            with on_pipe("M", _LEFT + i, _RIGHT + self._stage, _SCORES):
                T.gemm(
                    self.left[i, :, :width],
                    self.right[self._stage, :, :width],
                    self.scores.whole[i, :, :],
                    transpose_B=True,
                    clear_accum=panel == 0,
                )

    def _terms(self, width: int) -> int:
        """2 if the panel has columns of dO beside those of Q."""
        return 1 + (self.has_values and width == PANEL)

    def _rows(self, stage: Scalar, term: int, panel: Scalar, width: int) -> Buffer:
        """A panel of Q, or of dO, which is the last part."""
        return self.queries.panel(stage, panel, width, part=-term)

    @inline
    def _load_grad_scores(self) -> None:
        both = self.exchange.grad_scores
        with on_pipe("MTE1", _GRAD_SCORES):
            GRAD_SCORES_READY.wait()
            T.copy(both[:, :TILE], self.x)
            for i, first in enumerate((0, TILE) if self.has_values else (TILE,)):
                T.copy(both[:, first : first + TILE], self.transposed[i, :, :])
            GRAD_SCORES_FREE.post()

    @inline
    def _sum_queries(self, step: Step) -> None:
        if step.has_keys:
            for_each_panel(self.dim, self._add_to_queries, step, materialize(step.first_key))
        if step.is_last:
            with on_pipe("FIX", _GRAD_Q):
                GRAD_Q_FREE.wait()
                if step.has_keys:
                    for_each_panel(self.dim, self._deal_out_queries)
                GRAD_Q_READY.post()

    @inline
    def _add_to_queries(self, panel: Scalar, width: int, step: Step, first_key: Scalar) -> None:
        keys, right = self.exchange.keys, self.right_by_rows
        self._load_right(keys[step.key_stage, :, columns_of(panel, width)], right, width)
        with on_pipe("M", _RIGHT + self._stage, _GRAD_SCORES, _GRAD_Q):
            keep_order(GROUP, width)
            T.gemm(
                self.x,
                right[self._stage, :, :width],
                self.grad_q.whole[panel, :, :width],
                clear_accum=first_key == 0,
            )

    def _deal_out_queries(self, panel: Scalar, width: int) -> None:
        self.grad_q.deal_out(panel, self.exchange.grad_q, 0, panel * PANEL, width)

    @inline
    def _sum_keys(self, step: Step) -> None:
        GRAD_KEYS_FREE.wait()
        with self.queries.in_use(step) as stage:
            for_each_panel(self.dim, self._panel_of_keys, stage)
        GRAD_KEYS_READY.post()

    @inline
    def _panel_of_keys(self, panel: Scalar, width: int, stage: Scalar) -> None:
        right = self.right_by_rows
        for i in tuple(range(self._terms(width))):
            self._load_right(self._rows(stage, i, panel, width), right, width)
            with on_pipe("M", _RIGHT + self._stage, _GRAD_SCORES, _GRAD_KEYS + panel % 2):
                T.gemm(
                    self.transposed[i, :, :],
                    right[self._stage, :, :width],
                    self.grad_keys.whole[panel % 2, :, :width],
                    transpose_A=True,
                    clear_accum=i == 0,
                )
        with on_pipe("FIX", _GRAD_KEYS + panel % 2):
            self.grad_keys.deal_out(panel % 2, self.exchange.grad_keys, 0, panel * PANEL, width)
