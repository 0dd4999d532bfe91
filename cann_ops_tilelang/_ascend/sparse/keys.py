"""A vector core's half of each tile of keys, on its way from GM through UB to L1.

The cube core could fetch rows itself, but takes too long over each copy, and can't expand FP8.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import tilelang.ascend.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, materialize, on_pipe, short
from cann_ops_tilelang._ascend.semaphores import Semaphore

from .operands import PANEL
from .steps import Step
from .strips import Strips

# Keys that are laid out at once, while others are fetched.
BATCH = 16
_MAX_BATCHES = 4

KEYS_READY = Semaphore(0, "MTE3", "MTE1")

OUTBOX_STAGES = 2
# Mutexes, one for each stage.
OUTBOX, _PLACES, _FETCHED = 0, 2, 4
FREE_MUTEX = _FETCHED + _MAX_BATCHES


def rows_parameter(name: str) -> Buffer:
    """Rows of bytes by their place. They may overlap."""
    shape, unit = T.dynamic(f"{name}_places, {name}_bytes"), T.dynamic(f"{name}_unit", "int64")
    return T.StridedTensor(shape, (unit, 1), "uint8")


@dataclass(frozen=True)
class Cache:
    """Two `rows_parameter`, and the lists. `tails` is read only if `places` has two parts."""

    rows: Buffer
    tails: Buffer
    places: Buffer


class Fetched(Protocol):
    """Half a tile of keys in UB, as the cache holds them."""

    rows: Buffer  # uint8
    row_bytes: int  # of those that are read
    tail_at: int | None  # the byte from which a row may come from `Cache.tails`

    def lay_out(self, first: Scalar, strips: Strips, stage: Scalar) -> None:
        """A batch of keys as BF16. This is called in `T.SimdVF`."""


@dataclass(frozen=True)
class _Part:
    """The first `size` bytes of some rows, and where they go in a fetched row."""

    number: int
    rows: Buffer
    at: int
    size: int

    @property
    def columns(self) -> slice:
        return slice(self.at, self.at + self.size)

    def pairs(self, distance: Scalar) -> Buffer:
        """A view of each row beside the one `distance` bytes further."""
        shape, strides = (self.rows.shape[0], 2, self.size), (self.rows.strides[0], distance, 1)
        return T.StridedTensor(shape, strides, "uint8", data=self.rows.data)


class KeyLoader:
    """`targets` are the stages in L1. They take a key's columns one after another.

    `extra` is the cache of the second lists, if the work items have any.
    """

    def __init__(
        self,
        half: Scalar,
        cache: Cache,
        fetched: Fetched,
        targets: Sequence[Buffer],
        extra: Cache | None = None,
    ) -> None:
        self.half, self.cache, self.extra, self.fetched = half, cache, extra, fetched
        self.keys = int(fetched.rows.shape[0])
        assert self.keys <= _MAX_BATCHES * BATCH
        self.targets, columns = [], 0
        for target in targets:
            self.targets.append((columns, target))
            columns += int(target.shape[-1])
        self.places = T.alloc_shared((2, 2, self.keys), "uint32")  # [stages, parts, keys]
        self.outbox = Strips.allocate(OUTBOX_STAGES, BATCH, max(columns, PANEL))

    @inline
    def fetch_places(self, step: Step) -> None:
        if step.has_keys:
            query, stage = materialize(step.items.query(step.item)), step.number % 2
            first = materialize(step.position + self.half * self.keys)
            with on_pipe("MTE2", _PLACES + stage):
                if step.in_extra:
                    self._fetch_places(self.extra, query, first, stage)
                else:
                    self._fetch_places(self.cache, query, first, stage)

    @inline
    def _fetch_places(self, cache: Cache, query: Scalar, first: Scalar, stage: Scalar) -> None:
        for part in T.serial(cache.places.shape[1]):
            T.copy(
                cache.places[query, part, first : first + self.keys], self.places[stage, part, :]
            )

    @inline
    def pass_on(self, fetched: Step, sent: Step) -> None:
        """Send one step's keys to L1. As each batch leaves UB, fetch the next step's over it."""
        in_extra = False if self.extra is None else self._in_extra(fetched)
        for batch in T.serial(self.keys // BATCH):
            if sent.has_keys:
                self._send(sent, batch)
            if fetched.has_keys:
                if in_extra:
                    self._fetch(self.extra, batch, fetched.number % 2)
                else:
                    self._fetch(self.cache, batch, fetched.number % 2)
        if sent.has_keys:
            KEYS_READY.post()

    @inline
    def _in_extra(self, step: Step) -> Scalar:
        """This reads GM, so it is asked once for all batches."""
        found = T.alloc_var("int32", init=0)
        if step.has_keys:
            found = T.Select(step.in_extra, 1, 0)
        return found != 0

    @inline
    def _fetch(self, cache: Cache, batch: Scalar, stage: Scalar) -> None:
        fetched = self.fetched
        with on_pipe("S", _PLACES + stage), on_pipe("MTE2", _FETCHED + batch):
            if fetched.tail_at is not None and cache.places.shape[1] == 2:
                self._fetch_part(batch, stage, _Part(0, cache.rows, 0, fetched.tail_at))
                tail_bytes = fetched.row_bytes - fetched.tail_at
                self._fetch_part(batch, stage, _Part(1, cache.tails, fetched.tail_at, tail_bytes))
            else:
                self._fetch_part(batch, stage, _Part(0, cache.rows, 0, fetched.row_bytes))

    @inline
    def _fetch_part(self, batch: Scalar, stage: Scalar, part: _Part) -> None:
        """Few copies can be in flight, so each takes two keys."""
        for pair in T.serial(BATCH // 2):
            row = batch * BATCH + 2 * pair
            first, second = (
                materialize(T.cast(self.places[stage, part.number, row + i], "int32"))
                for i in (0, 1)
            )
            if first <= second:
                distance = materialize((second - first) * part.rows.strides[0])
                T.copy(
                    part.pairs(distance)[first, :, :],
                    self.fetched.rows[row : row + 2, part.columns],
                )
            else:  # only if the pages of a cache interleave
                T.copy(part.rows[first, : part.size], self.fetched.rows[row, part.columns])
                T.copy(part.rows[second, : part.size], self.fetched.rows[row + 1, part.columns])

    @inline
    def _send(self, step: Step, batch: Scalar) -> None:
        stage = batch % OUTBOX_STAGES
        with on_pipe("V", _FETCHED + batch, OUTBOX + stage), T.SimdVF():
            self.fetched.lay_out(short(batch) * BATCH, self.outbox, stage)
        with on_pipe("MTE3", OUTBOX + stage):
            corner = step.key_stage, self.half * self.keys + batch * BATCH, 0
            for column, target in self.targets:
                self.outbox.send(stage, column, target, corner)
