"""A CTA of the backward pass: which warp does what, and what lies in shared memory."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import panels
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.mma import WARP_ROWS, TensorCores
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang.attention.mla.cuda.keys import LATENT_PANELS, ROPE_PANEL, Cache
from cann_ops_tilelang.attention.mla.cuda.plan import Shape
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM

TEAM_THREADS, THREADS = 128, 256


@dataclass(frozen=True)
class Work:
    """What one warp works on.

    It has 16 of the group's heads. The warps of a team that have the same heads each take a *part*:
    of a tile's keys for the scores, and of the team's columns for the queries' gradient.
    """

    shape: Shape
    team: Team
    cache: Cache
    query: Expr
    first_head: Expr  # of the CTA's group
    scale: Expr

    @property
    def cores(self) -> TensorCores:
        return TensorCores(self.shape.uses_wgmma)

    @property
    def warp_head(self) -> Expr:
        """The warp's first head, counted within the group."""
        return self.team.thread // 32 % self.shape.head_blocks * WARP_ROWS

    @property
    def parts(self) -> int:
        return TEAM_THREADS // 32 // self.shape.head_blocks

    @property
    def part(self) -> Expr:
        return self.team.thread // 32 // self.shape.head_blocks

    @property
    def keys(self) -> int:
        return self.shape.keys // self.parts

    def scores_part(self, tile: Tile) -> Tile:
        """The warp's part of a `[heads, keys]` tile."""
        return tile.from_row(self.warp_head).within(self.part * self.keys)

    def column_count(self, columns: int) -> int:
        """How many of so many columns the warp has."""
        return columns // (self.team.count * self.parts)

    def first_column(self, columns: int) -> Expr:
        return (self.team.index * self.parts + self.part) * self.column_count(columns)

    def latent_part(self, tile: Tile) -> Tile:
        return tile.panel(self.first_column(LATENT_PANELS))

    def rope_part(self, tile: Tile) -> Tile:
        return tile.panel(ROPE_PANEL).within(self.first_column(ROPE_DIM))


@dataclass(frozen=True)
class Shared:
    q: Tile
    grad_out: Tile
    keys: Tile  # all stages
    grad_scores: Tile
    probabilities: Tile  # times the keys' share
    handover: Buffer  # the FP32 probabilities, from each thread of team 0 to its twin in team 1
    # These three have a value for each head.
    deltas: Buffer
    shares: Buffer  # the fraction of the softmax's mass that a sink leaves to the keys
    grad_lse: Buffer  # times the scale
    slots: Buffer  # [stages, keys], with -1 past the end of the list

    def tile(self, stage: Expr, dim: int) -> Tile:
        return self.keys.panel(stage * (dim // PANEL))


@T.macro
def allocate_shared(work: Work) -> Shared:
    shape, dim = work.shape, work.cache.dim
    q, grad_out = panels.allocate(shape.heads, dim), panels.allocate(shape.heads, LATENT_DIM)
    keys = panels.allocate(shape.keys, shape.stages * dim)
    # The scores' gradients and the probabilities each fill half of this panel.
    scores = panels.allocate(shape.heads, 2 * shape.keys)
    handover = panels.table((work.keys // 8, TEAM_THREADS, 4), T.float32)
    deltas, shares, grad_lse = (panels.table((shape.heads,), T.float32) for _ in range(3))
    slots = panels.table((shape.stages, shape.keys), T.int32)
    return Shared(
        q=q,
        grad_out=grad_out,
        keys=keys,
        grad_scores=scores,
        probabilities=scores.within(shape.keys),
        handover=handover,
        deltas=deltas,
        shares=shares,
        grad_lse=grad_lse,
        slots=slots,
    )
