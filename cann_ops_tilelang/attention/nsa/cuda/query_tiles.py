"""What a query-major CTA holds: its rows, and the stages through which their keys pass."""

from dataclasses import dataclass

import tilelang.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.nsa.cuda.packing import QueryTile, locate_keys
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.cuda.walk import DONE, Walk


@dataclass(frozen=True)
class QueryRows:
    """The rows of a CTA's GEMMs: every head of one group, for as many tokens as fit."""

    queries: QueryTile
    heads: Heads
    kv_head: Expr
    count: int

    @property
    def threads(self) -> int:
        return 2 * self.count

    def locate(self, row: Expr) -> tuple[tuple[Expr, Expr], Expr]:
        token, member = row // self.heads.group, row % self.heads.group
        index = self.queries.first_token + token, self.kv_head * self.heads.group + member
        return index, token < self.queries.tokens


@dataclass(frozen=True)
class KeyStream:
    """Copies the tiles of a walk from K and V into shared memory."""

    rows: QueryRows
    walk: Walk
    all_k: Buffer  # in global memory
    all_v: Buffer
    k: Buffer  # the pipeline's stages
    v: Buffer

    @inline
    def fetch_upcoming(self, stage: Expr) -> None:
        if self.walk.upcoming[0] != DONE:
            sequence, first = self.rows.queries.sequence, self.walk.upcoming[0] * self.k.shape[1]
            locate = locate_keys(
                materialize(sequence.first_key + first),
                materialize(sequence.keys - first),
                self.rows.kv_head,
            )
            tiles.fetch(self.all_k, locate, self.k, stage, self.rows.threads)
            tiles.fetch(self.all_v, locate, self.v, stage, self.rows.threads)


@T.macro
def key_stages(heads: Heads, tile_keys: int, arch: str) -> tuple[Buffer, Buffer]:
    shape = tiles.stage_count(arch), tile_keys, heads.dim
    k_tiles, v_tiles = tiles.operand(*shape, heads.dtype), tiles.operand(*shape, heads.dtype)
    return k_tiles, v_tiles
