"""How the estimates of a round's rows lie in global memory.

The first `capacity` tiles hold them as the scores lie, a `pitch` apart. The sparse samples follow
once more, side by side, so that reading those does not touch every sector of a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.hisa.cuda.candidates import estimates, thresholds
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import Sampling
from cann_ops_tilelang.attention.hisa.cuda.row_table import Round
from cann_ops_tilelang.attention.hisa.cuda.score.tile_scheduler import WorkItem
from cann_ops_tilelang.attention.hisa.cuda.shapes import TILE


@dataclass(frozen=True)
class StoredEstimates:
    tensor: Buffer  # [tiles, TILE], as uint16
    capacity: Expr
    candidates: int

    @property
    def shift(self) -> int:
        return Sampling.sparse(self.candidates).shift

    @property
    def flat(self) -> Buffer:
        return T.reshape(self.tensor, (self.tensor.shape[0] * TILE,))

    @property
    def quads(self) -> Buffer:
        """Four estimates in two words."""
        return T.view(self.tensor, (self.tensor.shape[0] * (TILE // 4), 2), T.uint32)

    def first_sample(self, offset: Expr) -> Expr:
        """Of the row whose estimates begin at `offset`. Both are multiples of four."""
        return self.capacity * TILE + (offset >> self.shift)


@T.macro
def store_tile(
    stored: StoredEstimates,
    dots: Sequence[Buffer],
    scales: Sequence[Expr],
    current: Round,
    item: WorkItem,
    tile: Expr,
) -> None:
    """A team calls this, with its GEMMs of the tile's keys and the item's summed queries."""
    pairs = T.alloc_local((2,), T.uint32)
    column = materialize(tile * TILE + T.get_thread_binding() % TILE // 4 * 4)
    samples = [(column >> stored.shift) + i for i in range(max(4 >> stored.shift, 1))]
    keys = [
        materialize(thresholds.sample_position(each, stored.shift) - column) for each in samples
    ]
    for number in T.unroll(dots[0].shape[1] // 4):
        member = estimates.own_member(number)
        if member < item.rows:
            for slab, accumulator in enumerate(dots):
                pairs[slab] = estimates.quad_pair(accumulator, scales, slab, number)
            offset = materialize(current.offset(item.first_row + member))
            quad = materialize((offset + column) // 4)
            for i in T.vectorized(2):
                stored.quads[quad, i] = pairs[i]
            for sample, key in zip(samples, keys, strict=True):
                if key >= 0 and key < 4:
                    bits = T.call_extern(
                        T.uint32, "__byte_perm", pairs[0], pairs[1], 0x10 + 0x22 * key
                    )
                    place = materialize(stored.first_sample(offset) + sample)
                    stored.flat[place] = T.cast(bits, T.uint16)
