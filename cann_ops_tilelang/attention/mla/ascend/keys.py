"""A vector core's half of each tile of keys, on its way from GM through UB to L1.

The cube core could fetch rows itself, but takes too long over each copy, and can't expand FP8.
"""

from dataclasses import dataclass

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    hardware_loop,
    on_pipe,
    pinned,
    short,
)
from cann_ops_tilelang._ascend.narrowing import narrowed_pair
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.mla.cache import (
    GROUP,
    KEY_DIM,
    LATENT_DIM,
    ROPE_AT,
    ROPE_DIM,
    SCALES_AT,
)

from .plan import TILE
from .steps import KEYS_READY, Exchange, Step
from .strips import STRIP, Strips

_HALF = TILE // 2
# A half passes through UB in batches, so that one is fetched while another is laid out.
_BATCH = 16
_BATCHES = _HALF // _BATCH
_BLOCK_BYTES, _BLOCKS = 32, 8  # of a register

OUTBOX_STAGES = 2
# Mutexes, one for each stage.
OUTBOX, _PLACES, _FETCHED = 0, 2, 4
FREE_MUTEX = _FETCHED + _BATCHES


@dataclass(frozen=True)
class Cache:
    """`latent` and `rope` are `Rows.by_place`. With one part to the lists, `rope` is not read."""

    latent: Buffer
    rope: Buffer
    places: Buffer
    dim: int
    quantized: bool

    @property
    def rope_at(self) -> int:
        return ROPE_AT if self.quantized else 2 * LATENT_DIM

    @property
    def row_bytes(self) -> int:
        """Of those that are read."""
        return self.rope_at + 2 * (self.dim - LATENT_DIM)

    @property
    def may_be_apart(self) -> bool:
        return self.dim > LATENT_DIM and not self.quantized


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
    def __init__(self, half: Scalar, cache: Cache, exchange: Exchange) -> None:
        self.half, self.cache, self.exchange = half, cache, exchange
        self.pitch = ceil_div(cache.row_bytes, _BLOCK_BYTES) * _BLOCK_BYTES
        self.places = T.alloc_shared((2, 2, _HALF), "uint32")
        self.fetched = T.alloc_shared((_HALF, self.pitch), "uint8")
        self.outbox = Strips.allocate(OUTBOX_STAGES, _BATCH, KEY_DIM)

    @inline
    def fetch_places(self, step: Step) -> None:
        if step.has_keys:
            query, stage = pinned(step.items.query(step.item)), step.number % 2
            first = pinned(step.items.lengths[query] - step.keys_left + self.half * _HALF)
            with on_pipe("MTE2", _PLACES + stage):
                for part in T.serial(self.cache.places.shape[1]):
                    T.copy(
                        self.cache.places[query, part, first : first + _HALF],
                        self.places[stage, part, :],
                    )

    @inline
    def pass_on(self, fetched: Step, sent: Step) -> None:
        """As each batch of one step leaves, that of the next takes its place."""
        for batch in T.serial(_BATCHES):
            if sent.has_keys:
                self._send(sent, batch)
            if fetched.has_keys:
                self._fetch(batch, fetched.number % 2)
        if sent.has_keys:
            KEYS_READY.post()

    @inline
    def _fetch(self, batch: Scalar, stage: Scalar) -> None:
        cache = self.cache
        with on_pipe("S", _PLACES + stage), on_pipe("MTE2", _FETCHED + batch):
            if cache.may_be_apart and cache.places.shape[1] == 2:
                self._fetch_part(batch, stage, _Part(0, cache.latent, 0, cache.rope_at))
                self._fetch_part(batch, stage, _Part(1, cache.rope, cache.rope_at, 2 * ROPE_DIM))
            else:
                self._fetch_part(batch, stage, _Part(0, cache.latent, 0, cache.row_bytes))

    @inline
    def _fetch_part(self, batch: Scalar, stage: Scalar, part: _Part) -> None:
        """Few copies can be in flight, so each takes two keys."""
        for pair in T.serial(_BATCH // 2):
            row = batch * _BATCH + 2 * pair
            first, second = (
                pinned(T.cast(self.places[stage, part.number, row + i], "int32")) for i in (0, 1)
            )
            if first <= second:
                distance = pinned((second - first) * part.rows.strides[0])
                T.copy(part.pairs(distance)[first, :, :], self.fetched[row : row + 2, part.columns])
            else:  # only if pages interleave
                T.copy(part.rows[first, : part.size], self.fetched[row, part.columns])
                T.copy(part.rows[second, : part.size], self.fetched[row + 1, part.columns])

    @inline
    def _send(self, step: Step, batch: Scalar) -> None:
        stage, has_rope = batch % OUTBOX_STAGES, self.cache.dim > LATENT_DIM
        with on_pipe("V", _FETCHED + batch, OUTBOX + stage), T.SimdVF():
            for row in hardware_loop(_BATCH):
                for column in tuple(range(0, LATENT_DIM, GROUP)):
                    values = self._latent(short(batch) * _BATCH + row, column)
                    self.outbox.store(values, stage, row, column)
            if has_rope:
                self._lay_out_rope(short(batch) * _BATCH, stage)
        with on_pipe("MTE3", OUTBOX + stage):
            corner = step.key_stage, self.half * _HALF + batch * _BATCH, 0
            self.outbox.send(stage, 0, self.exchange.latent, corner)
            if has_rope:
                self.outbox.send(stage, LATENT_DIM, self.exchange.rope, corner)

    def _fetched_as(self, dtype: str) -> Buffer:
        return T.view(self.fetched, (_HALF, 8 * self.pitch // T.dtype(dtype).bits), dtype)

    def _latent(self, row: Scalar, column: int) -> Vector:
        """A register of a key's values."""
        if not self.cache.quantized:
            return S.vld(self._fetched_as("bfloat16")[row, column])
        scale = S.vld(self._fetched_as("float32")[row, SCALES_AT // 4 + column // GROUP], "BRC_B32")
        codes = (S.vld(self.fetched[row, column + first], "UNPK4_B8") for first in (0, LANES))
        values = (S.vcvt(as_type(each, "float8_e4m3fn"), "float32") for each in codes)
        return narrowed_pair(*(S.vmul(each, scale) for each in values))

    @inline
    def _lay_out_rope(self, first_row: Scalar, stage: Scalar) -> None:
        """In a quantised row they are not aligned for a load. A gather takes 8 rows of a strip."""
        lane, block_words = S.vci(0, "int32"), _BLOCK_BYTES // 4
        row = S.vshrs(lane, block_words.bit_length() - 1)
        words = S.vadd(lane, S.vmuls(row, self.pitch // 4 - block_words))
        for eighth in hardware_loop(_BATCH // _BLOCKS):
            fetched, first = self._fetched_as("uint32"), first_row + eighth * _BLOCKS
            for strip in tuple(range(ROPE_DIM // STRIP)):
                index = S.vadds(words, self.cache.rope_at // 4 + strip * block_words)
                values = S.vgather2(fetched[first, 0], as_type(index, "uint32"))
                place = stage, LATENT_DIM // STRIP + strip, eighth * _BLOCKS, 0
                S.vsts(self.outbox.staged[place], as_type(values, "bfloat16"), dist="NORM_B16")
