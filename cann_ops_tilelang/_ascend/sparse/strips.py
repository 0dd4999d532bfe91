"""Rows of BF16 in UB, laid out as L1 holds them: as *strips* of 16 columns, one after another."""

import math
from dataclasses import dataclass

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, Vector

STRIP = 16


@dataclass(frozen=True)
class Strips:
    staged: Buffer  # [stages, strips, rows + 1, STRIP]: the odd row spreads a store over UB's banks

    @classmethod
    def allocate(cls, stages: int, rows: int, columns: int) -> "Strips":
        return cls(T.alloc_shared((stages, columns // STRIP, rows + 1, STRIP), "bfloat16"))

    @property
    def pitch(self) -> int:
        return int(self.staged.shape[2])

    def store(self, values: Vector, stage: Scalar, row: Scalar, column: int) -> None:
        """128 values of a row."""
        T.evaluate(S.vsstb(values, self.staged[stage, column // STRIP, row, 0], self.pitch << 16))

    def send(self, stage: Scalar, column: int, target: Buffer, corner: tuple[Scalar, ...]) -> None:
        """Copy all rows to L1, from `column` on, and as many columns as `target` has."""
        source, (rows, columns) = self.staged[stage, column // STRIP, 0, 0], target.shape[-2:]
        shape, pitches = (self.pitch - 1, columns), {"src_pitch": self.pitch, "dst_pitch": rows}
        copy = T.ascend_nd2nz_post_copy(target[corner], source, *shape, **pitches, dtype="bfloat16")
        T.evaluate(copy)

    def as_rows(self, rows: int, columns: int, dtype: str) -> Buffer:
        """The start of each stage as plain rows."""
        stage = math.prod(map(int, self.staged.shape[1:])) * 16 // T.dtype(dtype).bits
        shape, strides = (self.staged.shape[0], rows, columns), (stage, columns, 1)
        return T.StridedTensor(shape, strides, dtype, data=self.staged.data, scope="shared.dyn")
