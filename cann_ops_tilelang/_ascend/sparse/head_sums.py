"""For each listed key, a sum over a query's heads.

    sums[s] = sum_h term(K[s] . Q[h], per_head[h])

The scores are computed transposed. So a key's heads lie along a register's lanes, and each vector
core has whole sums for half the keys. Every pipe of an AI core works on a different tile of keys:

    K        GM -MTE2-> UB -V-> UB -MTE3-> L1                     `keys.py`
    K Q^T    L1 -MTE1-> L0 -M-> L0C -FIX-> UB
    sums     UB -V-> UB -MTE3-> GM

The sums are in the order of the places. What lies past a list's end is undefined.
"""

import functools
from collections.abc import Callable, Sequence

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_major_k_layout

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    Vector,
    below,
    hardware_loop,
    materialize,
    on_pipe,
)
from cann_ops_tilelang._ascend.semaphores import Semaphore

from . import keys, operands
from .keys import KEYS_READY, KeyLoader
from .operands import PANEL, Accumulators, Queries, columns_of, for_each_panel
from .steps import KEY_STAGES, Step

# From a register of scores and one of `per_head`. It must give 0 outside the mask that follows.
Term = Callable[[Vector, Vector, Vector], Vector]

SCORES_READY, SCORES_FREE = Semaphore(1, "FIX", "V"), Semaphore(2, "V", "FIX")

# Mutexes, one for each of two stages.
_OPERANDS, _SCORES = operands.FREE_MUTEX, operands.FREE_MUTEX + 2
_PER_HEAD, _SUMS = keys.FREE_MUTEX, keys.FREE_MUTEX + 2


class Exchange:
    """`group` is all heads, rounded up to whole registers.

    The keys need no semaphore to free them: a vector core writes a stage only after it has received
    the scores of the tile that was there.
    """

    def __init__(self, tile: int, dim: int, group: int) -> None:
        self.tile, self.dim, self.group = tile, dim, group
        self.keys = T.alloc_l1((KEY_STAGES, tile, dim), "bfloat16")
        T.annotate_layout({self.keys: make_ascend_major_k_layout(self.keys)})
        self.scores = T.alloc_shared((1, tile // 2, group), "float32")


class CubeCore:
    depth = 2

    def __init__(self, exchange: Exchange, q: Sequence[Buffer], cores: int) -> None:
        self.exchange, tile, group = exchange, exchange.tile, exchange.group
        self.queries = Queries(group, q, cores)
        self.left = T.alloc_l0a((2, tile, PANEL), "bfloat16")
        self.right = T.alloc_l0b((2, group, PANEL), "bfloat16")
        self.gemms = T.alloc_var("int32")  # how many have been issued
        self.scores = Accumulators(2, tile, max(tile, group))
        T.annotate_layout({x: make_ascend_major_k_layout(x) for x in (self.left, self.right)})

    @inline
    def start(self) -> None:
        self.gemms[0] = 0

    def end(self) -> None:
        SCORES_FREE.wait()

    @inline
    def visit(self, step: Step, before: Step) -> None:
        if step.has_keys:
            if step.item != before.item:
                self.queries.load(step)
            KEYS_READY.wait()
            with self.queries.in_use(step) as stage:
                for_each_panel(self.exchange.dim, self._add_scores, step, stage)
            with on_pipe("FIX", _SCORES + step.number % 2):
                SCORES_FREE.wait()
                self.scores.deal_out(
                    step.number % 2, self.exchange.scores, 0, 0, self.exchange.group
                )
                SCORES_READY.post()

    @property
    def _stage(self) -> Scalar:
        """The stage of L0A and L0B that the next GEMM uses."""
        return self.gemms[0] % 2

    @inline
    def _add_scores(self, panel: Scalar, width: int, step: Step, stage: Scalar) -> None:
        columns = columns_of(panel, width)
        with on_pipe("MTE1", _OPERANDS + self._stage):
            T.copy(
                self.exchange.keys[step.key_stage, :, columns], self.left[self._stage, :, :width]
            )
            T.copy(self.queries.panel(stage, panel, width), self.right[self._stage, :, :width])
        with on_pipe("M", _OPERANDS + self._stage, _SCORES + step.number % 2):
            T.gemm(
                self.left[self._stage, :, :width],
                self.right[self._stage, :, :width],
                self.scores.whole[step.number % 2, :, : self.exchange.group],
                transpose_B=True,
                clear_accum=panel == 0,
            )
        self.gemms[0] += 1


class VectorCore:
    """`per_head` is FP32 [queries, heads], and `sums` FP32 [queries, width]."""

    depth = 5

    def __init__(
        self, exchange: Exchange, loader: KeyLoader, term: Term, per_head: Buffer, sums: Buffer
    ) -> None:
        self.scores, self.loader, self.term = exchange.scores, loader, term
        self.per_head, self.sums = per_head, sums
        self.firsts = range(0, exchange.group, LANES)  # the first head of each register
        self.per_head_ub = T.alloc_shared((2, exchange.group), "float32")
        self.sums_ub = T.alloc_shared((2, loader.keys), "float32")

    def start(self) -> None:
        SCORES_FREE.post()

    @inline
    def visit(self, *steps: Step) -> None:
        listed, fetched, sent, in_l1, scored = steps
        self.loader.fetch_places(listed)
        if in_l1.has_keys:
            query = materialize(in_l1.item)
            with on_pipe("MTE2", _PER_HEAD + in_l1.number % 2):
                heads = slice(0, self.per_head.shape[1])
                T.copy(self.per_head[query, heads], self.per_head_ub[in_l1.number % 2, heads])
        self.loader.pass_on(fetched, sent)
        if scored.has_keys:
            self._sum(scored)

    @inline
    def _sum(self, step: Step) -> None:
        stage = materialize(step.number % 2)
        with on_pipe("V", _PER_HEAD + stage, _SUMS + stage):
            SCORES_READY.wait()
            with T.SimdVF():
                own = [S.vld(self.per_head_ub[stage % 2, first]) for first in self.firsts]
                exist = [below(first, self.per_head.shape[1]) for first in self.firsts]
                for key in hardware_loop(self.loader.keys):
                    terms = [
                        self.term(S.vld(self.scores[0, key, first]), own[i], exist[i])
                        for i, first in enumerate(self.firsts)
                    ]
                    total = S.vcadd(functools.reduce(S.vadd, terms))
                    S.vsts(self.sums_ub[stage % 2, key], total, dist="ONEPT_B32")
            SCORES_FREE.post()
        query = materialize(step.item)
        first = materialize(step.first_key + self.loader.half * self.loader.keys)
        with on_pipe("MTE3", _SUMS + stage):
            T.copy(
                self.sums_ub[stage % 2, :],
                self.sums[query, first : first + self.loader.keys],
                l2_cache_ctrl=KEEP_IN_L2,
            )
