"""The producer's side of the forward pass's ring: the PV warps fill stages with queries and keys.

The producer runs ahead across work items, so the next one's queries and keys arrive while the
current one ends.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, panels
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.panels import PANEL, store_shared_unfenced
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.mla.cuda import keys, walk
from cann_ops_tilelang.attention.mla.cuda.dequantize import dequantize
from cann_ops_tilelang.attention.mla.cuda.keys import Cache, Heads, TeamPanels
from cann_ops_tilelang.attention.mla.cuda.stages import KEYS, Ring, WorkItems
from cann_ops_tilelang.attention.mla.cuda.walk import TiledLists, Walk
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM

# The registers of `Producer.cursor`: the work item that is being fetched, whether the next step is
# a tile of keys, and whether the last one was.
_ITEM, _HAS_KEYS, _HAD_KEYS = range(3)


@dataclass(frozen=True)
class Sources:
    """What the producer reads. CTA `c` takes the work items `c`, `c + ctas`, and so on."""

    q: Heads
    cache: Cache
    extra_cache: Cache | None
    lists: TiledLists
    items: WorkItems
    ctas: Expr


@dataclass(frozen=True)
class Producer:
    ring: Ring
    sources: Sources
    team: Team
    walk: Walk
    cursor: Buffer
    following: Buffer  # the query, split and group of the work item after the cursor's
    place: Buffer  # what `keys.locate` has found for this lane's key of the next step

    @property
    def locates_early(self) -> bool:
        """Whether the next step's keys are located while the PV GEMM runs.

        That pays where dequantising makes these warps the limit. With `Ring.ping_pong` the QK warps
        are, and it measures slower.
        """
        return self.ring.shape.uses_wgmma and not self.ring.ping_pong

    @property
    def team_panels(self) -> TeamPanels:
        return TeamPanels(self.team.index, self.team.count)

    @property
    def warp_rows(self) -> int:
        """How many of a tile's rows each warp fetches."""
        return self.ring.shape.keys // (self.team.threads // 32)

    @property
    def first_row(self) -> Expr:
        return self.team.thread // 32 * self.warp_rows

    @property
    def has_following(self) -> Expr:
        return self.cursor[_ITEM] + self.sources.ctas < self.sources.items.count

    @property
    def has_steps_left(self) -> Expr:
        """True until the consumer has been given the step that ends the CTA.

        Without `Ring.ping_pong`, a step is signalled only by the `refill` after its own.
        """
        lag = 0 if self.ring.ping_pong else self.sources.ctas
        return self.cursor[_ITEM] - lag < self.sources.items.count


@T.macro
def start_producer(ring: Ring, sources: Sources, team: Team, cta: Expr) -> Producer:
    cursor, following = T.alloc_local((3,), T.int32), T.alloc_local((3,), T.int32)
    cursor[_ITEM] = cta - sources.ctas
    cursor[_HAD_KEYS] = 0
    tile_walk = walk.allocate(sources.lists, sources.items.splits, team)
    place = T.alloc_local((2,), T.uint64)
    producer = Producer(ring, sources, team, tile_walk, cursor, following, place)
    _decode_following(producer)
    return producer


@T.macro
def _decode_following(producer: Producer) -> None:
    sources = producer.sources
    for i, value in enumerate(sources.items.decode(producer.cursor[_ITEM] + sources.ctas)):
        producer.following[i] = value


@T.macro
def before_refill(producer: Producer, stage: Expr) -> None:
    """Call this once the stage is scored. A GEMM may still be reading its tile."""
    if producer.locates_early:
        _find_step(producer, stage)


@T.macro
def refill(producer: Producer, stage: Expr, is_first: Expr) -> None:
    """Start to fetch the next step into a stage that this warp has finished reading.

    With `Ring.ping_pong`, the copies themselves signal the stage's mbarrier. Otherwise the warp
    goes on to wait for the copies into the stage before, and signals that one.
    """
    ring, team = producer.ring, producer.team
    if team.count == 1 or producer.sources.q.dim == LATENT_DIM:
        team.sync()
    elif producer.team_panels.has_rope:
        # This team's RoPE values will overwrite the probabilities, which the other team reads too.
        ring.probabilities_read(stage).sync()
    else:
        ring.probabilities_read(stage).arrive()
        team.sync()
    if not producer.locates_early:
        _find_step(producer, stage)
    _fetch_step(producer, stage)
    if ring.ping_pong:
        T.cp_async_barrier_noinc(ring.filled_mbarriers[stage])
        T.sync_warp()
        if panels.lane() == 0:
            T.barrier_arrive(ring.filled_mbarriers[stage])
        # If that branch ended where the caller's does, ptxas would take the whole loop to diverge.
        T.sync_warp()
    elif not is_first:
        _complete_step(producer, ring.before(stage))
    producer.cursor[_HAD_KEYS] = producer.cursor[_HAS_KEYS]


@T.macro
def _find_step(producer: Producer, stage: Expr) -> None:
    walk.skip_empty_tiles(producer.walk)
    producer.cursor[_HAS_KEYS] = T.cast(producer.walk.has_tile, T.int32)
    if producer.locates_early and producer.cursor[_HAS_KEYS] != 0:
        _locate_keys(producer)
        _note_existing(producer, stage)
        T.sync_warp()  # for the same reason as the last one in `refill`


@T.macro
def _fetch_step(producer: Producer, stage: Expr) -> None:
    ring, sources, cursor = producer.ring, producer.sources, producer.cursor
    has_keys = cursor[_HAS_KEYS] != 0
    if has_keys:
        if not producer.locates_early:
            _locate_keys(producer)
        tile, first, count = ring.tile(stage), producer.first_row, producer.warp_rows
        keys.fetch_located(sources.cache, producer.place, tile, first, count, producer.team_panels)
        if not producer.locates_early:
            _note_existing(producer, stage)
        if producer.has_following and not producer.walk.has_tile:
            _prefetch_heads(producer)
    else:
        cursor[_ITEM] += sources.ctas
        if cursor[_ITEM] < sources.items.count:
            _begin_work_item(producer, stage)
    T.ptx_commit_group()
    if producer.team.thread == 0:
        step = T.Select(has_keys, KEYS, cursor[_ITEM])
        store_shared_unfenced(ring.steps, (producer.team.index, stage), step)


@T.macro
def _begin_work_item(producer: Producer, stage: Expr) -> None:
    """Fetch its queries, and ask L2 for the lists of the work item after it."""
    sources, shape = producer.sources, producer.ring.shape
    query, split, group = [materialize(producer.following[i]) for i in range(3)]
    walk.begin(producer.walk, query, split)
    first_head, end_head = map(materialize, sources.items.heads_of(group))
    keys.fetch_heads(
        sources.q,
        query=query,
        first_head=first_head,
        tile=producer.ring.tile(stage),
        heads=shape.heads,
        threads=producer.team.threads,
        team_panels=producer.team_panels,
        end_head=end_head,
    )
    _decode_following(producer)
    if producer.has_following:
        walk.prefetch_lists(producer.walk, producer.following[0])


@T.macro
def _prefetch_heads(producer: Producer) -> None:
    """Ask L2 for the following work item's queries, a step before they are fetched."""
    sources, team, team_panels = producer.sources, producer.team, producer.team_panels
    query, parts = producer.following[0], team.threads // producer.ring.shape.heads
    first_head, end_head = sources.items.heads_of(producer.following[2])
    head = materialize(T.min(first_head + team.thread // parts, end_head - 1))
    for n in tuple(range(0, team_panels.count, parts)):
        panel = team_panels.first + (n + team.thread % parts) % team_panels.count
        l2.prefetch(sources.q.latent, (query, head, panel * PANEL))
    if sources.q.dim > LATENT_DIM:
        l2.prefetch(sources.q.rope, (query, head, sources.q.rope.shape[2] - PANEL))


@T.macro
def _locate_keys(producer: Producer) -> None:
    """Each warp locates the 32 keys among which its own rows are, and the walk moves on."""
    sources, place, word = producer.sources, producer.place, producer.first_row // 32
    if sources.lists.extra is None or producer.walk.is_in_first:
        keys.locate(sources.cache, producer.walk.slot(sources.lists.first, word), place)
    else:
        keys.locate(sources.extra_cache, producer.walk.slot(sources.lists.extra, word), place)
    walk.advance(producer.walk)


@T.macro
def _note_existing(producer: Producer, stage: Expr) -> None:
    exists = materialize(T.cast(T.ballot(keys.exists_at(producer.place[0])), T.uint32))
    if (producer.team.index == 0) & (producer.first_row % 32 + panels.lane() == 0):
        store_shared_unfenced(producer.ring.exists, (stage, producer.first_row // 32), exists)


@T.macro
def _complete_step(producer: Producer, stage: Expr) -> None:
    """Wait for a stage's copies, dequantise its keys, and signal the consumer.

    The copies of the step after it stay in flight.
    """
    ring, cache = producer.ring, producer.sources.cache
    T.ptx_wait_group(1)
    if cache.format.quantized:
        T.sync_warp()
        if producer.cursor[_HAD_KEYS] != 0:
            rows = keys.rows_of_warp(producer.first_row, producer.warp_rows)
            # WGMMA's accumulator leaves a thread only enough registers for one row at a time.
            at_once = 1 if ring.shape.uses_wgmma else len(rows)
            dequantize(cache, ring.tile(stage), rows, producer.team_panels, at_once, ring.arch)
    ring.cores.fence()
    ring.filled(stage).arrive()
