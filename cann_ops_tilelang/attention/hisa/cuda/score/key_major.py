"""The key-major scorer: a team holds a tile of keys in registers, and streams queries past it.

    scores[offsets[e] + j] = score(rows[e], key j of the tile)    for each entry e of a list

    keys      global -cp.async-> ring -ldmatrix-> registers, the A operand    once for a tile
    queries   global ----TMA---> ring, the B operand                          stages ahead

    tensor cores   |  GEMM of step i       |               |  GEMM of step i + 1   |
    threads        |  refill, store i - 1  |  weigh heads  |  refill, store i      |  weigh heads

That is Hopper's pipeline. Other GPUs use `cp.async` and `mma.sync`, which follows the store. A GEMM
hides only the store of the previous scores, and not their sum over heads, so several teams run on
an SM and fill each other's gaps.

A query is half the bytes of 128 keys, so this moves half as much through L2 as gathering each
row's blocks would, and only one GEMM operand comes from shared memory.
"""

from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, has_fp8, tiles
from cann_ops_tilelang._cuda.barriers import Team, join_team
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys
from cann_ops_tilelang.attention.hisa.cuda.score import dots, query_ring
from cann_ops_tilelang.attention.hisa.cuda.score.query_ring import Ring, RingShape
from cann_ops_tilelang.attention.hisa.cuda.shapes import MAX_ITEM_ROWS, STEP_HEADS

# So many threads can have 128 registers each.
_THREADS_PER_SM = 512
# With one slab, a thread on Hopper needs only 80.
_ONE_SLAB_THREADS = 768
# Keys that are expanded to FP16 take twice the registers, so a thread needs 168.
_EXPANDING_THREADS = 384


class Shape(NamedTuple):
    """A tile is one or two slabs. A tile of 32 keys fills half a slab."""

    tile: int
    slab: int
    slabs: int
    teams: int  # of a CTA
    sm_ctas: int
    ring: RingShape
    arch: str

    @classmethod
    def of(cls, heads: int, tile: int, arch: str) -> "Shape":
        slab, slabs = max(64, tile // 2), 2 if tile >= 128 else 1
        key_substages = slab * slabs // STEP_HEADS
        if arch != HOPPER:
            ctas = (_THREADS_PER_SM if has_fp8(arch) else _EXPANDING_THREADS) // (2 * slab)
            return cls(tile, slab, slabs, 1, ctas, RingShape(2, 1, key_substages), arch)
        # Hopper overlaps the GEMMs and epilogues of one CTA's teams better than those of several.
        teams = (_ONE_SLAB_THREADS if slabs == 1 else _THREADS_PER_SM) // (2 * slab)
        # Stages of two steps halve the barriers. With six teams they would not fit.
        stages, stage_steps = (3, 2) if slabs == 2 and heads == STEP_HEADS else (4, 1)
        return cls(tile, slab, slabs, teams, 1, RingShape(stages, stage_steps, key_substages), arch)

    @property
    def threads(self) -> int:
        return self.teams * 2 * self.slab


@dataclass(frozen=True)
class Scorer:
    shape: Shape
    ring: Ring
    keys: Keys
    scores: Buffer  # flat
    offsets: Buffer  # [teams, entries]: where each row's scores of the tile begin
    slab_keys: list[Buffer]
    accumulators: list[Buffer]
    own_key: Expr  # the key of the tile whose score this thread ends with
    exchange: dots.Exchange | None

    @property
    def team(self) -> Team:
        return self.ring.team


@T.macro
def allocate(scores: Buffer, q: Buffer, weights: Buffer, keys: Keys, shape: Shape) -> Scorer:
    T.annotate_min_blocks_per_sm(shape.sm_ctas)
    T.annotate_pass_configs(tiles.UNSEEN_FETCHES)
    team = join_team(2 * shape.slab, shape.teams)
    ring = query_ring.allocate(q, weights, team, shape.ring, shape.arch)
    flat_scores = T.reshape(scores, (scores.shape[0] * scores.shape[1],))
    offsets = T.alloc_shared((shape.teams, MAX_ITEM_ROWS), T.int32)
    # Each team has its own rows of these, and multiplies them by its own queries.
    rows = shape.teams * shape.slab
    slab_keys = [dots.allocate_slab(rows, int(q.shape[2])) for _ in range(shape.slabs)]
    accumulators = [tiles.accumulator(rows, STEP_HEADS) for _ in range(shape.slabs)]
    own_slab, own_row = dots.row_of_lane(team.thread % 32)
    # After a shuffle, ptxas keeps it in a register.
    own_key = materialize(T.shfl_xor(own_slab * shape.slab + team.thread // 32 * 16 + own_row, 0))
    exchange = dots.allocate_exchange(shape.threads, shape.slabs, shape.arch)
    return Scorer(
        shape, ring, keys, flat_scores, offsets, slab_keys, accumulators, own_key, exchange
    )


@T.macro
def fetch_keys(scorer: Scorer, base: Expr) -> Expr:
    """Start to copy the team's tile, 16 bytes a thread. Returns the scale of `own_key`."""
    shape, ring, team = scorer.shape, scorer.ring, scorer.team
    across = int(ring.queries.shape[2]) // 16
    sweep_keys = team.threads // across
    for first in tuple(range(0, shape.slabs * shape.slab, sweep_keys)):
        substage, first_row = divmod(first, STEP_HEADS)
        # A tile of 32 keys is fetched twice, as its page has no more.
        index = scorer.keys.index(base, (first + team.thread // across) % shape.tile)
        target = first_row + team.thread // across, team.thread % across * 16
        scorer.keys.fetch(index, ring.queries, (_key_substage(ring, substage), *target))
    T.ptx_commit_group()
    return materialize(scorer.keys.scale(base, scorer.own_key % shape.tile))


def _key_substage(ring: Ring, number: Expr) -> Expr:
    return ring.substage(ring.shape.first_key_substage + number)


@T.macro
def set_entry(scorer: Scorer, entry: Expr, row: Expr, offset: Expr) -> None:
    """Put a row of `q`, and the offset of its scores, in the team's list of rows to score."""
    scorer.ring.rows[scorer.team.index, entry] = row
    scorer.offsets[scorer.team.index, entry] = offset


@T.macro
def repeat_first_entry(scorer: Scorer, entry: Expr) -> None:
    team = scorer.team.index
    set_entry(scorer, entry, scorer.ring.rows[team, 0], scorer.offsets[team, 0])


@T.macro
def score(scorer: Scorer, count: Expr, scale: Expr) -> None:
    """Score the first `count` rows of the team's list, after `fetch_keys` and `set_entry`.

    Stages are loaded whole, so the list must be padded with repeats to the end of the last one. The
    team must meet at its barrier before it begins another tile.
    """
    shape, ring, team = scorer.shape, scorer.ring, scorer.team
    stages, stage_steps, _ = shape.ring
    first = T.alloc_var(T.int32)
    sums = T.alloc_local((shape.slabs, 2), T.float32)
    steps = materialize(T.ceildiv(count, len(ring.members)))
    team.sync()
    for stage in tuple(range(stages - 1)):
        query_ring.fetch(ring, stage, stage * stage_steps, steps)
    T.ptx_wait_group(0)
    team.sync()
    for number, slab in enumerate(scorer.slab_keys):
        key = number * shape.slab + team.thread // 32 * 16
        dots.load_slab(slab, ring.queries, _key_substage(ring, key // STEP_HEADS), key % STEP_HEADS)

    first = 0
    while first < steps:
        for number in tuple(range(stages * stage_steps)):
            if number > 0 and first + number >= steps:
                T.loop_break()
            _start_step(scorer, number, first + number, steps)
            for member in ring.members:
                if number + member > 0 or first > 0:
                    _store(scorer, sums, (first + number) * len(ring.members) + member - 1, scale)
                if member == 0:
                    _finish_step(scorer, number)
                weights_row = ring.head_weights, ring.substage(number), member
                dots.weigh_heads(sums, scorer.accumulators, weights_row, ring.heads, member)
        first += stages * stage_steps
    _store(scorer, sums, steps * len(ring.members) - 1, scale)


@T.macro
def _store(scorer: Scorer, sums: Buffer, entry: Expr, scale: Expr) -> None:
    offset = materialize(scorer.offsets[scorer.team.index, entry])
    total = dots.sum_over_quad(sums, scorer.exchange)
    if scorer.shape.tile >= 128 or scorer.own_key < scorer.shape.tile:
        scorer.scores[materialize(offset + scorer.own_key)] = total * scale


@T.macro
def _start_step(scorer: Scorer, number: int, step: Expr, steps: Expr) -> None:
    """Hopper starts the step's GEMMs here. A stage's first step refills the previous stage."""
    ring, arch = scorer.ring, scorer.shape.arch
    stages, stage_steps, _ = ring.shape
    stage, turn = divmod(number, stage_steps)
    if turn == 0:
        query_ring.wait(ring, stage)
    if arch == HOPPER:
        dots.start_gemms(
            scorer.slab_keys, ring.queries, ring.substage(number), scorer.accumulators, arch
        )
    if turn == 0:
        if arch == HOPPER:
            ring.team.sync()
        query_ring.fetch(ring, (stage - 1) % stages, step + (stages - 1) * stage_steps, steps)


@T.macro
def _finish_step(scorer: Scorer, number: int) -> None:
    ring, arch = scorer.ring, scorer.shape.arch
    if arch != HOPPER:
        dots.start_gemms(
            scorer.slab_keys, ring.queries, ring.substage(number), scorer.accumulators, arch
        )
    tiles.finish_gemms(arch, *scorer.accumulators)
