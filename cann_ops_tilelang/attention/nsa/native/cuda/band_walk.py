"""The walk over the consecutive tiles that hold the bands of a CTA's tokens."""

from dataclasses import dataclass

import tilelang.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES, own_row
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import QueryTile
from cann_ops_tilelang.attention.nsa.cuda.shapes import TILE, Heads
from cann_ops_tilelang.attention.nsa.cuda.walk import DONE


@dataclass(frozen=True)
class BandWalk:
    upcoming: Buffer
    current: Buffer
    end: Expr  # the key after the last one that any row sees
    seen: list[tuple[Expr, Expr]]  # the range of keys that each of the thread's rows sees

    @inline
    def advance(self) -> None:
        self.current[0] = self.upcoming[0]
        self.upcoming[0] = T.Select(
            (self.current[0] + 1) * TILE < self.end, self.current[0] + 1, DONE
        )

    def visible(self, half: int) -> tuple[Expr, Expr]:
        begin, end = (key - self.current[0] * TILE for key in self.seen[half])
        return materialize(T.max(begin, 0)), materialize(T.min(end, TILE))


@T.macro
def walk_band(band: Band, queries: QueryTile, heads: Heads) -> BandWalk:
    upcoming, current = T.alloc_local((1,), T.int32), T.alloc_local((1,), T.int32)
    begin = materialize(band.begin(queries.position(0)))
    end = materialize(T.min(band.end(queries.position(queries.tokens - 1)), queries.sequence.keys))
    upcoming[0] = T.Select(begin < end, begin // TILE, DONE)
    positions = [queries.position(own_row(half) // heads.group) for half in HALVES]
    seen = [(materialize(band.begin(p)), materialize(band.end(p))) for p in positions]
    return BandWalk(upcoming, current, end, seen)
