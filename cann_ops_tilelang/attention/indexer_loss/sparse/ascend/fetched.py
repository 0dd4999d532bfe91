"""The indexer's keys in UB, and how they become strips."""

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import BYTE_LANES, Buffer, Scalar, hardware_loop
from cann_ops_tilelang._ascend.sparse.keys import BATCH, Cache, KeyLoader
from cann_ops_tilelang._ascend.sparse.strips import Strips


class _Fetched:
    """Each key has a register's room. What lies past its end is laid out too, but is not sent."""

    tail_at: int | None = None

    def __init__(self, keys: int, dim: int) -> None:
        self.row_bytes = 2 * dim
        self.rows = T.alloc_shared((keys, BYTE_LANES), "uint8")
        self.values = T.view(self.rows, (keys, BYTE_LANES // 2), "bfloat16")

    @inline
    def lay_out(self, first: Scalar, strips: Strips, stage: Scalar) -> None:
        for key in hardware_loop(BATCH):
            strips.store(S.vld(self.values[first + key, 0]), stage, key, 0)


def key_loader(half: Scalar, k: Buffer, slots: Buffer, stages: Buffer) -> KeyLoader:
    """From the rows of `k` to the `stages` in L1. A key's slot is its place too."""
    _, tile, dim = map(int, stages.shape)
    return KeyLoader(half, Cache(k, k, slots), _Fetched(tile // 2, dim), [stages])
