"""The producer's side of the forward pass's ring: the PV warps fill stages with queries and keys.

The producer runs ahead across work items, so the next one's queries and keys arrive while the
current one ends.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, lists, panels
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.lists import Lists
from cann_ops_tilelang._cuda.panels import ROW_LANES, store_shared_unfenced
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.mla.cuda import keys
from cann_ops_tilelang.attention.mla.cuda.keys import Cache, Heads, TeamPanels
from cann_ops_tilelang.attention.mla.cuda.stages import KEYS, Ring, WorkItems

# The registers of `Producer.cursor`: the work item that is being fetched, its query, that query's
# offset, the next tile of its list, and the number of tiles that are still to be fetched.
_ITEM, _QUERY, _OFFSET, _TILE, _TILES_LEFT = range(5)
_READS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Sources:
    """What the producer reads. CTA `c` takes the work items `c`, `c + ctas`, and so on."""

    q: Heads
    cache: Cache
    lists: Lists
    items: WorkItems
    ctas: Expr


@dataclass(frozen=True)
class Producer:
    ring: Ring
    sources: Sources
    team: Team
    counts: Buffer  # shared memory for `_count_tiles`
    cursor: Buffer
    indices: Buffer  # those of this thread's rows of the next tile, which are read a step ahead

    @property
    def team_panels(self) -> TeamPanels:
        return TeamPanels(self.team.index, self.team.count)

    @property
    def rows(self) -> tuple[Expr, ...]:
        return keys.rows_of_thread(self.ring.shape.keys, self.team.threads)

    @property
    def has_steps_left(self) -> Expr:
        """True until the consumer has been given the step that ends the CTA.

        Without `Ring.ping_pong`, a step is signalled only by the `refill` after its own.
        """
        lag = 0 if self.ring.ping_pong else self.sources.ctas
        return self.cursor[_ITEM] - lag < self.sources.items.count


@T.macro
def start_producer(ring: Ring, sources: Sources, team: Team, cta: Expr) -> Producer:
    counts = panels.table((team.count, team.threads // 32), T.int32)
    cursor = T.alloc_local((5,), T.int32)
    indices = T.alloc_local((ring.shape.keys * ROW_LANES // team.threads,), T.int32)
    cursor[_ITEM] = cta - sources.ctas
    cursor[_TILES_LEFT] = 0
    return Producer(ring, sources, team, counts, cursor, indices)


@T.macro
def refill(producer: Producer, stage: Expr, is_first: Expr) -> None:
    """Start to fetch the next step into a stage that this warp has finished reading.

    With `Ring.ping_pong`, the copies themselves signal the stage's mbarrier. Otherwise the warp
    goes on to wait for the copies into the stage before, and signals that one.
    """
    ring, team = producer.ring, producer.team
    if team.count == 1:
        team.sync()
    elif producer.team_panels.has_rope:
        # This team's RoPE values will overwrite the probabilities, which the other team reads too.
        ring.probabilities_read(stage).sync()
    else:
        ring.probabilities_read(stage).arrive()
        team.sync()
    _fetch_step(producer, stage)
    if ring.ping_pong:
        T.cp_async_barrier_noinc(ring.filled_mbarriers[stage])
        T.sync_warp()
        if panels.lane() == 0:
            T.barrier_arrive(ring.filled_mbarriers[stage])
    elif not is_first:
        _complete_step(producer, ring.before(stage))


@T.macro
def _fetch_step(producer: Producer, stage: Expr) -> None:
    cursor = producer.cursor
    has_keys = materialize(cursor[_TILES_LEFT]) > 0
    if has_keys:
        _fetch_keys(producer, stage)
    else:
        cursor[_ITEM] += producer.sources.ctas
        if cursor[_ITEM] < producer.sources.items.count:
            _begin_work_item(producer, stage)
    T.ptx_commit_group()
    if producer.team.thread == 0:
        step = T.Select(has_keys, KEYS, cursor[_ITEM])
        store_shared_unfenced(producer.ring.steps, (producer.team.index, stage), step)


@T.macro
def _begin_work_item(producer: Producer, stage: Expr) -> None:
    """Fetch its queries, count its tiles, and ask L2 for the list of the work item after it."""
    sources, cursor, team = producer.sources, producer.cursor, producer.team
    shape = producer.ring.shape
    query, split, group = sources.items.decode(cursor[_ITEM])
    cursor[_QUERY] = query
    cursor[_TILE] = split
    cursor[_OFFSET] = lists.offset_of(sources.lists, cursor[_QUERY])
    _read_indices(producer)
    keys.fetch_heads(
        sources.q,
        query=cursor[_QUERY],
        first_head=materialize(group * shape.heads),
        tile=producer.ring.tile(stage),
        heads=shape.heads,
        threads=team.threads,
        team_panels=producer.team_panels,
    )
    cursor[_TILES_LEFT] = _count_tiles(
        sources.lists,
        query=cursor[_QUERY],
        tile_keys=shape.keys,
        first=cursor[_TILE],
        stride=sources.items.splits,
        team=team,
        table=producer.counts,
    )
    following = cursor[_ITEM] + sources.ctas
    if following < sources.items.count:
        _prefetch_list(sources.lists, sources.items.decode(following)[0], team)


@T.macro
def _read_indices(producer: Producer) -> None:
    first = producer.cursor[_TILE] * producer.ring.shape.keys
    for i, row in enumerate(producer.rows):
        producer.indices[i] = producer.sources.lists.index(producer.cursor[_QUERY], first + row)


@T.macro
def _fetch_keys(producer: Producer, stage: Expr) -> None:
    ring, sources, cursor = producer.ring, producer.sources, producer.cursor
    count = len(producer.rows)
    slots = [sources.lists.slot(producer.indices[i], cursor[_OFFSET]) for i in range(count)]
    cursor[_TILE] += sources.items.splits
    cursor[_TILES_LEFT] -= 1
    _read_indices(producer)
    if producer.team.index == 0:
        bits = sum(T.Select(slot.exists, 1 << i, 0) for i, slot in enumerate(slots))
        store_shared_unfenced(ring.exists, (stage, producer.team.thread // ROW_LANES), bits)
    keys.fetch(sources.cache, slots, ring.tile(stage), producer.rows, producer.team_panels)


@T.macro
def _complete_step(producer: Producer, stage: Expr) -> None:
    """Wait for a stage's copies, dequantise its keys, and signal the consumer.

    The copies of the step after it stay in flight.
    """
    ring, cache_format = producer.ring, producer.sources.cache.format
    T.ptx_wait_group(1)
    if cache_format.quantized:
        T.sync_warp()
        step = materialize(ring.steps[producer.team.index, stage])
        if step == KEYS:
            # WGMMA's accumulator leaves a thread only enough registers for one row at a time.
            at_once = 1 if ring.shape.uses_wgmma else len(producer.rows)
            for first in tuple(range(0, len(producer.rows), at_once)):
                rows = producer.rows[first : first + at_once]
                keys.dequantize(
                    cache_format, ring.tile(stage), rows, producer.team_panels, ring.arch
                )
    ring.cores.fence()
    ring.filled(stage).arrive()


@T.macro
def _prefetch_list(key_lists: Lists, query: Expr, team: Team) -> None:
    """Prefetch the start of a list into L2. Each thread asks for one line of 32 entries."""
    if team.thread * 32 < key_lists.entries:
        l2.prefetch(key_lists.indices, (query, team.thread * 32))


@T.macro
def _count_tiles(
    key_lists: Lists,
    query: Expr,
    tile_keys: int,
    first: Expr,
    stride: Expr,
    team: Team,
    table: Buffer,
) -> Expr:
    """Count the tiles `first`, `first + stride` and so on, up to the last with an index >= 0.

    `table` is `[teams, warps]` in shared memory. Another barrier must come before its next use.
    """
    count, tile = T.alloc_var(T.int32), T.alloc_var(T.int32)
    count = 0
    tile = team.thread // tile_keys
    while (first + tile * stride) * tile_keys < key_lists.entries:
        for _ in T.unroll(_READS_IN_FLIGHT):
            index = materialize(
                key_lists.index(
                    query, (first + tile * stride) * tile_keys + team.thread % tile_keys
                )
            )
            count = T.Select(index >= 0, tile + 1, count)
            tile += team.threads // tile_keys
    store_shared_unfenced(table, (team.index, team.thread // 32), T.warp_reduce_max(count))
    team.sync()
    return materialize(T.warp_reduce_max(table[team.index, team.thread % table.shape[1]]))
