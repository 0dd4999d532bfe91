"""A vector core's half of each tile of candidates' keys, on its way from GM through UB to L1.

The time goes to starting copies, which a vector core does faster than a cube core. Each copy takes
two keys, as two rows whose stride is their distance. A buffer of keys counts as pages of one.
"""

import math

import tilelang.ascend.language as T
from tilelang import tvm
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    BYTE_LANES,
    LANES,
    Buffer,
    Scalar,
    hardware_loop,
    materialize,
    on_pipe,
)
from cann_ops_tilelang._ascend.semaphores import Semaphore
from cann_ops_tilelang.attention.hisa.ascend.loaders import L1_STAGES
from cann_ops_tilelang.attention.hisa.ascend.score import FIRST_FREE_MUTEX, FIRST_FREE_SEMAPHORE
from cann_ops_tilelang.attention.hisa.ascend.tiles import TILE

MAX_SLOTS = 8 * TILE  # in UB at a time

# Semaphores between the cores, counting stages of keys in L1.
KEYS_READY = Semaphore(FIRST_FREE_SEMAPHORE, "MTE3", "MTE1")
KEYS_FREE = Semaphore(FIRST_FREE_SEMAPHORE + 1, "MTE1", "MTE3")

_HALF = TILE // 2
_STRIP = 32  # bytes of each key that lie together in L1
_PITCH = _HALF + 1  # the odd row spreads a store over UB's banks

_FETCHED_STAGES, _OUTBOX_STAGES = 4, 2
_FETCHED, _OUTBOX, _SLOTS = range(FIRST_FREE_MUTEX, FIRST_FREE_MUTEX + 12, 4)  # mutexes


class Gatherer:
    """Call `load_slots`, and then `fetch` and `send` for each tile of those. `load` counts tiles.

    A slot of -1 is outside the cache. Its key is zeros or a key fetched earlier, as are those that
    fill up a short tile.
    """

    def __init__(self, half: Scalar, k: Buffer, k_l1: Buffer) -> None:
        self.half, self.k, self.k_l1 = half, k, k_l1
        self.page_size, self.dim = int(k.shape[1]), int(k.shape[2])
        self.slots = T.alloc_shared((MAX_SLOTS,), "int32")
        self.slot_pairs = T.view(self.slots, (MAX_SLOTS // 2,), "int64")
        rows = _HALF + BYTE_LANES // self.dim  # loading the last key into a register reads past it
        self.fetched = T.alloc_shared((_FETCHED_STAGES, rows, self.dim), "uint8")
        self.outbox = T.alloc_shared((_OUTBOX_STAGES, self.dim // _STRIP, _PITCH, _STRIP), "uint8")

    @inline
    def clear(self) -> None:
        size = math.prod(map(int, self.fetched.shape))
        words = T.view(self.fetched, (size // 4,), "int32")
        with on_pipe("V", *range(_FETCHED, _FETCHED + _FETCHED_STAGES)), T.SimdVF():
            for i in hardware_loop(size // BYTE_LANES):
                S.vsts(words[i * LANES], S.vdup(0, "int32"))

    @inline
    def load_slots(self, listed: Buffer, count: Scalar) -> None:
        """`listed` is a region of GM."""
        with on_pipe("MTE2", _SLOTS):
            T.copy(listed, self.slots[:count])

    @inline
    def fetch(self, load: Scalar, tile: Scalar, count: Scalar) -> None:
        """The keys of the `tile`-th tile of the `count` slots."""
        stage, start = load % _FETCHED_STAGES, materialize(tile * TILE + self.half * _HALF)
        keys = materialize(T.min(count - start, _HALF))
        with on_pipe("S", _SLOTS), on_pipe("MTE2", _FETCHED + stage):
            for pair in T.serial(T.ceildiv(keys, 2)):
                # With a load for each slot, the scalar unit would be far slower than the copies.
                both = materialize(self.slot_pairs[start // 2 + pair])
                first = materialize(T.cast(both, "int32"))
                is_alone = 2 * pair + 1 == keys
                second = materialize(T.if_then_else(is_alone, first, T.cast(both >> 32, "int32")))
                self._fetch_pair(stage, 2 * pair, first, second)

    @inline
    def send(self, load: Scalar) -> None:
        """Lay the keys out as L1 holds them, in strips, and hand them to the cube core."""
        fetched_stage, stage = load % _FETCHED_STAGES, load % _OUTBOX_STAGES
        with on_pipe("V", _FETCHED + fetched_stage, _OUTBOX + stage), T.SimdVF():
            in_key = S.pset(8, f"PAT_VL{self.dim}")
            for key in hardware_loop(_HALF):
                values = S.vld(self.fetched[fetched_stage, key, 0])
                T.evaluate(S.vsstb(values, self.outbox[stage, 0, key, 0], _PITCH << 16, in_key))
        with on_pipe("MTE3", _OUTBOX + stage):
            KEYS_FREE.wait()
            self._copy_to_l1(stage, load % L1_STAGES)
            KEYS_READY.post()

    def _copy_to_l1(self, stage: Scalar, l1_stage: Scalar) -> None:
        """One burst for each strip. `T.copy` would take strips only of 16 or 32 bits."""
        target = T.access_ptr(self.k_l1[l1_stage, self.half * _HALF, 0], "w")
        source = T.access_ptr(T.view(self.outbox, dtype=self.k_l1.dtype)[stage, 0, 0, 0], "r")
        bursts, gaps = (self.dim // _STRIP, _HALF), (_PITCH - _HALF, TILE - _HALF)
        copy = tvm.ir.Op.get("tl.ascend_copy_ubuf_to_cbuf")
        T.evaluate(T.call_intrin("void", copy, target, source, 0, *bursts, *gaps))

    @inline
    def _fetch_pair(self, stage: Scalar, row: Scalar, first: Scalar, second: Scalar) -> None:
        distance = materialize(self._address(second) - self._address(first))
        if T.min(first, second) >= 0 and distance >= 0:
            page, offset = first // self.page_size, first % self.page_size
            T.copy(self._pairs(distance)[page, offset, :, :], self.fetched[stage, row : row + 2, :])
        else:  # only in a cache of pages
            for i, slot in ((0, first), (1, second)):
                if slot >= 0:
                    key = self.k[slot // self.page_size, slot % self.page_size, :]
                    T.copy(key, self.fetched[stage, row + i, :])

    def _address(self, slot: Scalar) -> Scalar:
        page, offset = slot // self.page_size, slot % self.page_size
        return T.cast(page, "int64") * self.k.strides[0] + offset * self.dim

    def _pairs(self, distance: Scalar) -> Buffer:
        """A view of each key beside the one `distance` bytes further."""
        shape = self.k.shape[0], self.page_size, 2, self.dim
        strides = self.k.strides[0], self.dim, distance, 1
        return T.StridedTensor(shape, strides, "uint8", data=self.k.data)
