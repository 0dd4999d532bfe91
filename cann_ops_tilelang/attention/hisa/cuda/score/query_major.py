"""The query-major scorer: a CTA holds the queries of a row group, and streams its keys past them.

    scores[m, t * TILE + j] = score(m, key j of tile t)    for each row m and tile t of a work item

It scores the means of blocks, every key of a row that drops no block, and the kept blocks of rows
that are too few to be scored key-major. In decoding, a row group is one request's rows, and memory
bounds the kernel. In prefill a tile serves many rows, and the tensor cores do.

The queries are copied to shared memory once for a work item, whose tiles are divided among the
CTA's teams. Each warp has 32 keys of a tile, and three tiles under way:

    tile t + 2   chosen blocks, block table --> the keys' base
    tile t + 1   global -cp.async-> shared
    tile t       shared -ldmatrix-> registers -GEMM with each step's queries-> weigh heads -> store

A warp copies only its own keys, and moving them to registers frees their stage for the next tile.
So nothing in the loop over tiles waits for a barrier.

In a decoding step with `candidate_topk`, it also stores the long rows' estimates.
"""

from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda import has_large_sms, l2, tiles
from cann_ops_tilelang._cuda.barriers import Team, join_team
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    lane_index,
    materialize,
    pdl_wait,
    warp_index,
)
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.candidates import estimator
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.row_table import Rounds, Share
from cann_ops_tilelang.attention.hisa.cuda.score import dots, tile_scheduler
from cann_ops_tilelang.attention.hisa.cuda.score.tile_scheduler import WorkItem
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    STEP_HEADS,
    TILE,
    max_group_rows,
)

PRELUDE = l2.PRELUDE + dots.PRELUDE

_SLAB = TILE // 2


class Shape(NamedTuple):
    heads: int
    dim: int
    teams: int
    step_rows: int
    max_steps: int

    @classmethod
    def of(cls, heads: int, dim: int, arch: str, halved: bool = False) -> "Shape":
        """As many teams as have 128 registers a thread, or as fit in 99 KiB of shared memory."""
        step_rows = STEP_HEADS // heads
        teams = 4 if has_large_sms(arch) else 2
        max_steps = max_group_rows(heads, arch, halved) // step_rows
        return cls(heads, dim, teams, step_rows, max_steps)

    @property
    def group_rows(self) -> int:
        return self.max_steps * self.step_rows

    @property
    def threads(self) -> int:
        return self.teams * TILE


@dataclass(frozen=True)
class KeySource:
    keys: Keys
    storage: Storage
    settings: Settings
    block_table: Buffer
    chosen: Buffer


@T.macro
def score(
    scores: Buffer,
    q: Buffer,
    weights: Buffer,
    first_row: Expr,
    source: KeySource,
    table: Buffer,
    rounds: Rounds,
    share: Share,
    shape: Shape,
    arch: str,
    independent: Expr = False,
    estimating: estimator.Estimator | None = None,
) -> None:
    """Score the work items of a share. It reads the table and the queries before its `pdl_wait`.

    If `independent`, the kernels that may still be running touch only the rows that drop blocks, so
    the other rows are scored without waiting.
    """
    heads, dim, teams, step_rows, max_steps = shape
    T.annotate_min_blocks_per_sm(1)
    team = join_team(TILE, teams)
    queries = tiles.operand(max_steps, STEP_HEADS, dim, T.float8_e4m3fn)
    staged = tiles.operand(2, teams * _SLAB, dim, T.float8_e4m3fn)
    head_weights = T.alloc_shared((max_steps * step_rows, heads), T.float32)
    slabs = [dots.allocate_slab(teams * _SLAB, dim) for _ in range(2)]
    accumulators = [tiles.accumulator(teams * _SLAB, STEP_HEADS) for _ in range(2)]
    exchange = dots.allocate_exchange(shape.threads, len(slabs), arch)
    tile, step, steps_left, base, offset = (T.alloc_var(T.int32) for _ in range(5))
    next_scale = T.alloc_var(T.float32)
    sums = T.alloc_local((len(slabs), 2), T.float32)
    flat_scores = T.reshape(scores, (scores.shape[0] * scores.shape[1],))

    # Within a caller's loop, whatever is not set here would be kept from one trip to the next.
    next_scale = 0
    for accumulator in accumulators:
        T.clear(accumulator)

    work = tile_scheduler.assign(table, rounds, share)
    while work.has_work:
        item = tile_scheduler.next_item(work, step_rows)
        _fetch_queries(q, weights, first_row, item, queries, head_weights, shape.threads)
        T.ptx_commit_group()
        # The keys of a row group that is at most half full are taken to be read only once.
        policy = materialize(l2.policy(2 * item.rows <= rounds.group_rows))
        steps = materialize(T.ceildiv(item.rows, step_rows))
        _divide_among_teams(item, steps, team, tile, step, steps_left)
        if item.scattered or not independent:
            pdl_wait(arch)
        base = _look_up(source, item, tile)
        if steps_left > 0:
            next_scale = _fetch_keys(source, base, staged, policy)
        T.ptx_commit_group()
        base = _look_up(source, item, tile + 1)
        # The group's rows have no more keys than fill its tiles.
        is_long = item.tiles * TILE > source.settings.exact_keys
        if estimating is not None and is_long:
            estimator.sum_queries(estimating, q, weights, first_row + item.first_row, item.rows)
        T.ptx_wait_group(1)
        tiles.fence_and_sync(arch)
        if work.has_work:
            _prefetch_queries(q, first_row + item.first_row + item.rows, item.rows, shape.threads)

        first_offset = materialize(work.round.offset(item.first_row) + team.thread)
        while steps_left > 0:
            dots.load_slabs(slabs, staged)
            scale = materialize(next_scale)
            offset = first_offset + step * step_rows * work.round.pitch + tile * TILE
            end_step = materialize(T.min(steps, step + steps_left))
            steps_left -= end_step - step
            tile += 1
            if steps_left > 0:
                next_scale = _fetch_keys(source, base, staged, policy)
                base = _look_up(source, item, tile + 1)
            if estimating is not None and is_long and step == 0:
                estimator.store_tile(estimating, slabs, scale, work.round, item, tile - 1)

            while step < end_step:
                this_step = step
                dots.start_gemms(slabs, queries, this_step % max_steps, accumulators, arch)
                tiles.finish_gemms(arch, *accumulators)
                for member in tuple(range(step_rows)):
                    row = this_step * step_rows + member
                    dots.weigh_heads(sums, accumulators, (head_weights, row), heads, member)
                    total = dots.sum_over_quad(sums, exchange)
                    if member == 0 or row < item.rows:
                        flat_scores[offset] = total * scale
                    offset += work.round.pitch
                step += 1
            step = 0
    pdl_wait(arch)


@T.macro
def _divide_among_teams(
    item: WorkItem, steps: Expr, team: Team, tile: T.Ref, step: T.Ref, count: T.Ref
) -> None:
    """Set the tile and the step at which this team begins, and the `count` of its steps.

    Teams get whole tiles, unless a tile has more steps than there are teams.
    """
    grain = materialize(T.Select(steps > team.count, 1, steps))
    grains = materialize((item.end_tile - item.first_tile) * T.Select(steps > team.count, steps, 1))
    begin = materialize(T.ceildiv(grains * team.index, team.count) * grain)
    count = T.ceildiv(grains * (team.index + 1), team.count) * grain - begin  # noqa: F841
    tile = T.truncdiv(begin, steps)
    step = begin - tile * steps  # noqa: F841, these are references
    tile += item.first_tile


@T.macro
def _prefetch_queries(q: Buffer, first_row: Expr, rows: Expr, threads: int) -> None:
    """Bring the following rows' queries into L2, as they are most likely the next row group's.

    The tensor cores idle while a row group's queries are loaded.
    """
    heads = int(q.shape[1])
    head = T.alloc_var(T.int32)
    head = T.get_thread_binding()
    while head < T.min(rows, q.shape[0] - first_row) * heads:
        l2.prefetch(q, (first_row + head // heads, head % heads, 0))
        head += threads


def _warp_column(tile: Expr) -> Expr:
    """The first of this warp's 32 keys. They lie in one block."""
    return tile * TILE + T.get_thread_binding() % TILE // 32 * 32


@T.macro
def _look_up(source: KeySource, item: WorkItem, tile: Expr) -> Expr:
    """The base of this lane's key, as `Keys` takes it. Any tile is safe to ask for."""
    size, block_topk = source.settings.block_size, source.settings.block_topk
    page_size = source.storage.page_size
    position = T.alloc_var(T.int32)
    position = _warp_column(tile)
    if page_size == 1:
        position += lane_index()
    elif block_topk is not None:  # noqa: SIM102, known when tracing
        if item.scattered:
            index = materialize(T.min(position // size, block_topk - 1))
            position = source.chosen[item.first_row, index] * size + position % size
    if page_size is None:
        position += item.origin
    else:
        entry = materialize(T.min(position // page_size, source.block_table.shape[1] - 1))
        position = source.block_table[item.origin, entry]
    return position


@T.macro
def _fetch_keys(source: KeySource, base: Expr, staged: Buffer, policy: Expr) -> Expr:
    """Start to copy the warp's keys, so that lane `i` ends with the score of key `i`.

    Returns that key's scale.
    """
    keys, page_size = source.keys, source.storage.page_size
    across = int(staged.shape[2]) // 16
    lane, warp = lane_index(), warp_index()
    column = lane % across * 16
    first = 0 if page_size is None else _warp_column(0) % page_size
    for sweep in tuple(range(across)):
        key = sweep * (32 // across) + lane // across
        if page_size == 1:
            index = keys.index(materialize(T.shfl_sync(base, key)), 0)
        else:
            index = keys.index(base, first + key)
        slab, row = dots.row_of_lane(key)
        keys.fetch(index, staged, (slab, warp * 16 + row, column), policy)
    return keys.scale(base, 0 if page_size == 1 else first + lane)


@T.macro
def _fetch_queries(
    q: Buffer,
    weights: Buffer,
    first_row: Expr,
    item: WorkItem,
    queries: Buffer,
    head_weights: Buffer,
    threads: int,
) -> None:
    heads, across = int(q.shape[1]), int(q.shape[2]) // 16
    thread = T.get_thread_binding()
    row = materialize(first_row + item.first_row)
    head = T.alloc_var(T.int32)
    head = thread // across
    while head < item.rows * heads:
        column = thread % across * 16
        index = row + head // heads, head % heads, column
        target = head // STEP_HEADS, head % STEP_HEADS, column
        tiles.fetch_elements(q, index, queries, target, 16, None)
        head += threads // across
    member, first_head = thread * 4 // heads, thread * 4 % heads
    if member < item.rows:
        source = row + member, first_head
        tiles.fetch_elements(weights, source, head_weights, (member, first_head), 4, None)


@T.macro
def prefetch_block_table(block_table: Buffer, shape: Shape) -> None:
    """Each thread brings a sector into L2, which in a decoding step covers the whole table."""
    entry = materialize((T.get_block_binding() * shape.threads + T.get_thread_binding()) * 8)
    request = materialize(T.truncdiv(entry, block_table.shape[1]))
    if request < block_table.shape[0]:
        l2.prefetch(block_table, (request, entry - request * block_table.shape[1]))
