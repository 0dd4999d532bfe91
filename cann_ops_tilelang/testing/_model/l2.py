"""Which bytes L2 serves and which GM, over the launches of one model, and how long they take.

L2 starts empty. A sector that a launch reads or writes stays in it, unless the copy's hint says to
bypass L2. A later read of that sector hits with probability min(1, capacity / footprint), where the
footprint is all that was left in L2 from the start of that launch to the end of the reader's. A
write that stays in L2 goes on to GM with the odds of a miss. So the order of blocks doesn't matter.
"""

import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from cann_ops_tilelang.traffic import ASCEND_950PR

CYCLES_PER_SECOND = 1.65e9
_SECTOR = 128  # bytes


@dataclass(frozen=True)
class Traffic:
    gm_bytes: int
    l2_bytes: int
    cycles: float


class L2:
    """Fewer cores than the chip has get their share of its capacity and of both bandwidths."""

    def __init__(self, cube_cores: int) -> None:
        self._share = min(1, cube_cores / ASCEND_950PR.cube_cores)
        self.capacity = int(ASCEND_950PR.l2_bytes * self._share)
        # Sectors by their stamp, which numbers the launch that last left them in L2. 0 is none.
        self.resident = np.zeros(1, np.int64)
        self.reread = np.zeros(1, np.int64)  # by the running launch
        # By storage, not by address, which the host's allocator reuses as it likes.
        self._stamps = weakref.WeakKeyDictionary[UntypedStorage, NDArray[np.int32]]()

    def stamps(self, tensor: Tensor) -> NDArray[np.int32]:
        """One for each sector of the tensor's storage."""
        storage = tensor.untyped_storage()
        sectors = storage.nbytes() // _SECTOR + 1
        if len(self._stamps.get(storage, ())) != sectors:
            self._stamps[storage] = np.zeros(sectors, np.int32)
        return self._stamps[storage]

    def begin_launch(self) -> int:
        """Returns its stamp."""
        self.resident = np.append(self.resident, 0)
        self.reread = np.zeros_like(self.resident)
        return len(self.resident) - 1

    def end_launch(self, from_gm: int, into_l2: int, past_l2: int) -> Traffic:
        """Takes the sectors that were read but not resident, written to L2, and written past it."""
        footprints = self.resident[:0:-1].cumsum() * _SECTOR  # from this launch backwards
        odds = self.capacity / np.maximum(footprints, self.capacity)
        hits = self.reread[:0:-1] @ odds + into_l2 * odds[0]
        gm_bytes = round((from_gm + past_l2 + self.reread.sum() + into_l2 - hits) * _SECTOR)
        l2_bytes = round(hits * _SECTOR)
        seconds = (
            gm_bytes / ASCEND_950PR.gm_bytes_per_second
            + l2_bytes / ASCEND_950PR.l2_bytes_per_second
        )
        return Traffic(gm_bytes, l2_bytes, seconds / self._share * CYCLES_PER_SECOND)
