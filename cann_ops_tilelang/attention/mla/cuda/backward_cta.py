"""A CTA of the backward pass: which warp does what, what lies in shared memory, and the barriers.

It has up to three teams of four warps. Two compute the scores' gradients, and are called the *score
teams*. The third computes the keys' gradient.
"""

from dataclasses import dataclass, replace

import tilelang.language as T

from cann_ops_tilelang._cuda import panels
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.mma import WARP_ROWS, TensorCores, own_row
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, warp_index
from cann_ops_tilelang.attention.mla.cuda.keys import LATENT_PANELS, ROPE_PANEL, Cache
from cann_ops_tilelang.attention.mla.cuda.plan import Shape
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM

TEAM_WARPS = 4
TEAM_THREADS = 32 * TEAM_WARPS
P_TEAM, DS_TEAM, DK_TEAM = range(3)
SCORE_TEAMS = 2
SCORE_THREADS = SCORE_TEAMS * TEAM_THREADS

# Each of these joins two teams.
SCORE_TEAMS_MEET, HANDED_OVER, PAIR_WRITTEN, PAIR_READ = (
    NamedBarrier(FIRST_FREE_BARRIER + n, 2 * TEAM_THREADS) for n in range(4)
)


def warp_in_team() -> Expr:
    return warp_index() % TEAM_WARPS


@dataclass(frozen=True)
class Work:
    """What the CTA works on, and a score team's warp within that.

    The warp has 16 of the group's heads. The warps of a team that have the same heads each take a
    *part*: of a tile's keys for the scores, and of the team's columns for the queries' gradient.
    """

    shape: Shape
    cache: Cache
    extra: Cache | None  # its slots are numbered after those of `cache`
    query: Expr
    first_head: Expr  # of the CTA's group
    scale: Expr
    slots: Buffer  # the query's list is the row `in_chunk`: see `order.py`
    in_chunk: Expr
    lengths: Buffer
    length: Expr = None

    def with_length(self) -> "Work":
        """Each team reads it for itself, or one that is short of registers would spill it for all.

        The shuffle tells the compiler that it is uniform.
        """
        return replace(self, length=materialize(T.shfl_sync(self.lengths[self.in_chunk], 0)))

    @property
    def cores(self) -> TensorCores:
        return TensorCores(self.shape.uses_wgmma)

    def slot(self, position: Expr) -> Expr:
        """It is -1 past the end of the list."""
        inside = position < self.slots.shape[1]
        return T.if_then_else(inside, self.slots[self.in_chunk, position], -1)

    def has_step(self, step: Expr) -> Expr:
        """Each step takes one tile of the list."""
        return step * self.shape.keys < self.length

    @property
    def warp_head(self) -> Expr:
        """The warp's first head, counted within the group."""
        return warp_in_team() % self.shape.head_blocks * WARP_ROWS

    def own_head(self, half: int) -> Expr:
        return self.warp_head + own_row(half)

    @property
    def parts(self) -> int:
        return TEAM_WARPS // self.shape.head_blocks

    @property
    def part(self) -> Expr:
        return warp_in_team() // self.shape.head_blocks

    @property
    def keys(self) -> int:
        return self.shape.keys // self.parts

    def column_count(self, columns: int) -> int:
        """How many of so many columns the warp has."""
        return columns // (SCORE_TEAMS * self.parts)

    def first_column(self, team: int, columns: int) -> Expr:
        return (team * self.parts + self.part) * self.column_count(columns)

    def latent_part(self, team: int, tile: Tile) -> Tile:
        return tile.panel(self.first_column(team, LATENT_PANELS))

    def rope_part(self, team: int, tile: Tile) -> Tile:
        return tile.panel(ROPE_PANEL).within(self.first_column(team, ROPE_DIM))


@dataclass(frozen=True)
class Shared:
    work: Work
    q: Tile
    grad_out: Tile
    keys: Tile  # all stages
    scores: Tile  # a panel of `[heads, dS | P]` for even steps, and one for odd ones
    deltas: Buffer  # for each head

    def tile(self, step: Expr) -> Tile:
        return self.keys.panel(step % self.work.shape.stages * (self.work.cache.dim // PANEL))

    def grad_scores(self, step: Expr) -> Tile:
        return self.scores.panel(step % 2)

    def probabilities(self, step: Expr) -> Tile:
        """They are multiplied by the keys' share."""
        return self.grad_scores(step).within(self.work.shape.keys)


@T.macro
def allocate_shared(work: Work) -> Shared:
    shape, dim = work.shape, work.cache.dim
    return Shared(
        work,
        q=panels.allocate(shape.heads, dim),
        grad_out=panels.allocate(shape.heads, LATENT_DIM),
        keys=panels.allocate(shape.keys, shape.stages * dim),
        scores=panels.allocate(shape.heads, 2 * PANEL),
        deltas=panels.table((shape.heads,), T.float32),
    )
