"""A vector core's half of each tile of keys, on its way from GM through UB to L1.

The cube core could fetch rows itself, but takes too long over each copy, and can't expand FP8.
"""

from dataclasses import dataclass

import tilelang.ascend.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    Buffer,
    Scalar,
    materialize,
    on_pipe,
    short,
)
from cann_ops_tilelang.attention.mla.formats import KEY_DIM, LATENT_DIM, ROPE_DIM, CacheFormat

from .fetched import BATCH, Fetched
from .plan import TILE
from .steps import KEYS_READY, Exchange, Step
from .strips import Strips

_HALF = TILE // 2
_BATCHES = _HALF // BATCH

OUTBOX_STAGES = 2
# Mutexes, one for each stage.
OUTBOX, _PLACES, _FETCHED = 0, 2, 4
FREE_MUTEX = _FETCHED + _BATCHES


@dataclass(frozen=True)
class Cache:
    """Two `CacheRows.by_place`, and the lists. `rope` is read only if `places` has two parts."""

    latent: Buffer
    rope: Buffer
    places: Buffer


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
    def __init__(
        self, half: Scalar, cache: Cache, dim: int, cache_format: CacheFormat, exchange: Exchange
    ) -> None:
        self.half, self.cache, self.exchange = half, cache, exchange
        self.places = T.alloc_shared((2, 2, _HALF), "uint32")  # [stages, parts, keys]
        self.fetched = Fetched(_HALF, dim, cache_format)
        self.outbox = Strips.allocate(OUTBOX_STAGES, BATCH, KEY_DIM)

    @inline
    def fetch_places(self, step: Step) -> None:
        if step.has_keys:
            query, stage = materialize(step.items.query(step.item)), step.number % 2
            first = materialize(step.items.lengths[query] - step.keys_left + self.half * _HALF)
            with on_pipe("MTE2", _PLACES + stage):
                for part in T.serial(self.cache.places.shape[1]):
                    T.copy(
                        self.cache.places[query, part, first : first + _HALF],
                        self.places[stage, part, :],
                    )

    @inline
    def pass_on(self, fetched: Step, sent: Step) -> None:
        """Send one step's keys to L1. As each batch leaves UB, fetch the next step's over it."""
        for batch in T.serial(_BATCHES):
            if sent.has_keys:
                self._send(sent, batch)
            if fetched.has_keys:
                self._fetch(batch, fetched.number % 2)
        if sent.has_keys:
            KEYS_READY.post()

    @inline
    def _fetch(self, batch: Scalar, stage: Scalar) -> None:
        cache, fetched = self.cache, self.fetched
        with on_pipe("S", _PLACES + stage), on_pipe("MTE2", _FETCHED + batch):
            if fetched.has_rope and not fetched.quantized and cache.places.shape[1] == 2:
                self._fetch_part(batch, stage, _Part(0, cache.latent, 0, fetched.rope_at))
                self._fetch_part(batch, stage, _Part(1, cache.rope, fetched.rope_at, 2 * ROPE_DIM))
            else:
                self._fetch_part(batch, stage, _Part(0, cache.latent, 0, fetched.row_bytes))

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
            else:  # only if pages interleave
                T.copy(part.rows[first, : part.size], self.fetched.rows[row, part.columns])
                T.copy(part.rows[second, : part.size], self.fetched.rows[row + 1, part.columns])

    @inline
    def _send(self, step: Step, batch: Scalar) -> None:
        stage = batch % OUTBOX_STAGES
        with on_pipe("V", _FETCHED + batch, OUTBOX + stage), T.SimdVF():
            self.fetched.lay_out(short(batch) * BATCH, self.outbox, stage)
        with on_pipe("MTE3", OUTBOX + stage):
            corner = step.key_stage, self.half * _HALF + batch * BATCH, 0
            self.outbox.send(stage, 0, self.exchange.latent, corner)
            if self.fetched.has_rope:
                self.outbox.send(stage, LATENT_DIM, self.exchange.rope, corner)
