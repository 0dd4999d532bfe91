"""A vector core's work: X and Y for half the heads, their dQ, and dK for half the keys."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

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
    short,
)
from cann_ops_tilelang._ascend.narrowing import narrowed, narrowed_pair
from cann_ops_tilelang._ascend.sparse import keys
from cann_ops_tilelang._ascend.sparse.keys import BATCH, OUTBOX, KeyLoader
from cann_ops_tilelang._ascend.sparse.steps import Heads, Step
from cann_ops_tilelang._ascend.sparse.strips import Strips

from .exchange import (
    GRAD_KEYS_FREE,
    GRAD_KEYS_READY,
    GRAD_Q_FREE,
    GRAD_Q_READY,
    GRAD_SCORES_FREE,
    GRAD_SCORES_READY,
    KEYS_FREE,
    SCORES_FREE,
    SCORES_READY,
    TILE,
    Exchange,
)

# Mutexes. The first two have one for each of two stages.
_INPUTS, _SLOTS, _GRAD_SCORES = range(keys.FREE_MUTEX, keys.FREE_MUTEX + 6, 2)
FREE_MUTEX = _GRAD_SCORES + 1


class Epilogue(Protocol):
    """What is particular to an op. `head` counts among this vector core's."""

    def fetch(self, step: Step, stage: Scalar) -> None:
        """Copy what the step needs from GM into one of two stages."""

    def grad_scores(
        self, stage: Scalar, head: Scalar, scores: Sequence[Vector], listed: Vector
    ) -> tuple[Vector, Vector]:
        """X and Y, from S and dP. They must be 0 outside `listed`, and past the last head."""

    def finish(self, step: Step, grad_q: Buffer) -> None:
        """Sees a list's dQ, and may change it. A list without keys gets zeros instead."""


class GradScores:
    def __init__(self, heads: Heads, exchange: Exchange, epilogue: Epilogue) -> None:
        self.heads, self.exchange, self.epilogue = heads, exchange, epilogue
        self.both = Strips.allocate(1, heads.rows, 2 * TILE)

    @inline
    def fetch(self, step: Step) -> None:
        if step.has_keys:
            with on_pipe("MTE2", _INPUTS + step.number % 2):
                self.epilogue.fetch(step, step.number % 2)

    @inline
    def visit(self, step: Step) -> None:
        if step.has_keys:
            keys_left, stage = materialize(step.listed), materialize(step.number % 2)
            with on_pipe("V", _INPUTS + stage, _GRAD_SCORES):
                SCORES_READY.wait()
                with T.SimdVF():
                    listed = below(0, keys_left)
                    for head in hardware_loop(self.heads.rows):
                        x, y = self.epilogue.grad_scores(stage % 2, head, self._of(head), listed)
                        self.both.store(narrowed_pair(x, y), 0, head, 0)
                SCORES_FREE.post()
            with on_pipe("MTE3", _GRAD_SCORES):
                GRAD_SCORES_FREE.wait()
                corner = self.heads.half * self.heads.rows, 0
                self.both.send(0, 0, self.exchange.grad_scores, corner)
                GRAD_SCORES_READY.post()

    def _of(self, head: Scalar) -> list[Vector]:
        scores = self.exchange.scores
        return [S.vld(scores[i, head, 0]) for i in range(int(scores.shape[0]))]


class QueryGradient:
    """UB is full, so the rounded rows leave through the keys' outbox."""

    def __init__(self, scores: GradScores, outbox: Strips, targets: Sequence[Buffer]) -> None:
        self.heads, self.epilogue, self.sums = scores.heads, scores.epilogue, scores.exchange.grad_q
        self.targets, self.pitch = targets, int(self.sums.shape[2])
        self.outbox = outbox
        ends = itertools.accumulate((int(part.shape[2]) for part in targets), initial=0)
        self.columns = [slice(*pair) for pair in itertools.pairwise(ends)]

    @inline
    def visit(self, step: Step) -> None:
        if step.is_last:
            GRAD_Q_READY.wait()
            if step.has_keys:
                self.epilogue.finish(step, self.sums)
            else:
                with T.SimdVF():
                    for head in hardware_loop(self.heads.rows):
                        for i in hardware_loop(self.pitch // LANES):
                            S.vsts(self.sums[0, head, i * LANES], S.vdup(0.0, "float32"))
            self._write(step)
            GRAD_Q_FREE.post()

    @inline
    def _write(self, step: Step) -> None:
        query, group = materialize(step.items.query(step.item)), step.items.group(step.item)
        staged = self.outbox.as_rows(BATCH, self.pitch, "bfloat16")
        for batch in T.serial(self.heads.rows // BATCH):
            first = materialize(self.heads.first(group) + batch * BATCH)
            count = materialize(T.min(BATCH, self.heads.all - first))
            if count > 0:
                with on_pipe("V", OUTBOX + batch), T.SimdVF():
                    words = S.pset(32)
                    for row in hardware_loop(BATCH):
                        for i in hardware_loop(self.pitch // LANES):
                            values = S.vld(self.sums[0, short(batch) * BATCH + row, i * LANES])
                            rounded = narrowed(values, "bfloat16")
                            S.vsts(staged[short(batch), row, i * LANES], rounded, words, "PK_B32")
                with on_pipe("MTE3", OUTBOX + batch):
                    for i, columns in enumerate(self.columns):
                        T.copy(
                            staged[batch, :count, columns],
                            self.targets[i][query, first : first + count, :],
                        )


class KeyGradient:
    """Adds dK to the rows of `sums` that `slots` names. That is in the order of the places.

    The rows of a second cache start at `first_extra`, and `extra_slots` counts from there.
    """

    def __init__(
        self,
        half: Scalar,
        exchange: Exchange,
        slots: Buffer,
        sums: Buffer,
        extra_slots: Buffer = None,
        first_extra: Scalar = 0,
    ) -> None:
        self.first, self.rows = half * (TILE // 2), exchange.grad_keys
        self.lists, self.sums = slots, sums
        self.extra_lists, self.first_extra = extra_slots, first_extra
        self.slots = T.alloc_shared((2, TILE // 2), "uint32")

    @inline
    def fetch_slots(self, step: Step) -> None:
        if step.has_keys:
            query = materialize(step.items.query(step.item))
            first = materialize(step.position + self.first)
            with on_pipe("MTE2", _SLOTS + step.number % 2):
                own = slice(first, first + TILE // 2)
                if step.in_extra:
                    T.copy(self.extra_lists[query, 0, own], self.slots[step.number % 2, :])
                else:
                    T.copy(self.lists[query, 0, own], self.slots[step.number % 2, :])

    @inline
    def visit(self, step: Step) -> None:
        if step.has_keys:
            count = materialize(T.min(step.listed - self.first, TILE // 2))
            start = 0 if self.extra_lists is None else self._start_of(step)
            GRAD_KEYS_READY.wait()
            T.set_atomic("add", "float32")
            with on_pipe("S", _SLOTS + step.number % 2):
                for key in T.serial(count):
                    slot = materialize(T.cast(self.slots[step.number % 2, key], "int64"))
                    T.copy(
                        self.rows[0, key, :], self.sums[start + slot, :], l2_cache_ctrl=KEEP_IN_L2
                    )
            T.set_atomic_none()
            GRAD_KEYS_FREE.post()

    def _start_of(self, step: Step) -> Scalar:
        return materialize(T.Select(step.in_extra, self.first_extra, 0))


class VectorCore:
    depth = 6

    def __init__(
        self,
        loader: KeyLoader,
        scores: GradScores,
        grad_q: Sequence[Buffer],
        grad_keys: KeyGradient,
    ) -> None:
        self.loader, self.scores, self.grad_keys = loader, scores, grad_keys
        self.grad_q = QueryGradient(scores, loader.outbox, grad_q)
        self.wanted = scores.exchange.wanted

    def start(self) -> None:
        for semaphore in (SCORES_FREE, GRAD_Q_FREE, GRAD_KEYS_FREE):
            semaphore.post()

    def end(self) -> None:
        GRAD_SCORES_FREE.wait()

    @inline
    def visit(self, *steps: Step) -> None:
        """MTE3 gets its copies in the order in which the cube core makes way for them."""
        listed, fetched, sent, in_l1, scored, summed = steps
        self.loader.fetch_places(listed)
        self.scores.fetch(in_l1)
        if self.wanted.keys:
            self.grad_keys.fetch_slots(scored)
        self.scores.visit(scored)
        if summed.has_keys:
            KEYS_FREE.wait()  # `sent` takes its stage
        self.loader.pass_on(fetched, sent)
        if self.wanted.queries:
            self.grad_q.visit(summed)
        if self.wanted.keys:
            self.grad_keys.visit(summed)
