"""The producer's side of the forward pass's ring: the PV warps fill stages with queries and keys.

The producer runs ahead across work items, so the next one's queries and keys arrive while the
current one ends.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, panels
from cann_ops_tilelang._cuda.barriers import Team
from cann_ops_tilelang._cuda.lists import Lists, Slot
from cann_ops_tilelang._cuda.panels import PANEL, store_shared_unfenced
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang.attention.mla.cuda import keys, walk
from cann_ops_tilelang.attention.mla.cuda.dequantize import dequantize
from cann_ops_tilelang.attention.mla.cuda.keys import Cache, Heads, TeamPanels
from cann_ops_tilelang.attention.mla.cuda.stages import KEYS, Ring, WorkItems
from cann_ops_tilelang.attention.mla.cuda.walk import TiledLists, Walk
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM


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
    item: Buffer  # a register with the work item that is being fetched
    had_keys: Buffer  # and one that says whether the last step was a tile of keys
    walk: Walk

    @property
    def team_panels(self) -> TeamPanels:
        return TeamPanels(self.team.index, self.team.count)

    @property
    def rows(self) -> tuple[Expr, ...]:
        return keys.rows_of_thread(self.ring.shape.keys, self.team.threads)

    @property
    def has_steps_left(self) -> Expr:
        """True until the consumer has been given the step that ends the CTA.

        Unless the copies signal it themselves, a step is signalled only in the turn after its own.
        """
        lag = 0 if self.ring.copies_signal else self.sources.ctas
        return self.item[0] - lag < self.sources.items.count


@T.macro
def start_producer(ring: Ring, sources: Sources, team: Team, cta: Expr) -> Producer:
    item, had_keys = T.alloc_local((1,), T.int32), T.alloc_local((1,), T.int32)
    had_keys[0] = 0
    item[0] = cta - sources.ctas
    return Producer(
        ring,
        sources,
        team,
        item,
        had_keys,
        walk.allocate(sources.lists, sources.items.splits, team),
    )


@T.macro
def during_gemm(producer: Producer, stage: Expr, is_first: Expr) -> None:
    """WGMMA runs in the background, so the warps complete the last step that they fetched."""
    ring = producer.ring
    dequantizes = ring.shape.uses_wgmma and not ring.copies_signal
    if dequantizes and producer.has_steps_left and not is_first:
        if producer.walk.has_tile:
            _in_either_cache(producer, _prefetch_keys, stage)
        _complete_step(producer, ring.before(stage), producer.had_keys[0], 0)


@T.macro
def refill(producer: Producer, stage: Expr, is_first: Expr) -> None:
    """Start to fetch the next step into a stage that this warp has finished reading.

    With `Ring.copies_signal`, the copies themselves signal the stage's mbarrier. Otherwise the warp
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
    had_keys = materialize(producer.had_keys[0])
    _fetch_step(producer, stage)
    if ring.copies_signal:
        T.cp_async_barrier_noinc(ring.filled_mbarriers[stage])
        T.sync_warp()
        if panels.lane() == 0:
            T.barrier_arrive(ring.filled_mbarriers[stage])
    elif not ring.shape.uses_wgmma and not is_first:
        _complete_step(producer, ring.before(stage), had_keys, 1)


@T.macro
def _fetch_step(producer: Producer, stage: Expr) -> None:
    item = producer.item
    walk.skip_empty_tiles(producer.walk)
    producer.had_keys[0] = T.cast(producer.walk.has_tile, T.int32)
    has_keys = materialize(producer.had_keys[0]) != 0
    if has_keys:
        _in_either_cache(producer, _fetch_keys, stage)
        if not producer.walk.has_tile:
            _prefetch_heads(producer)
    else:
        item[0] += producer.sources.ctas
        if item[0] < producer.sources.items.count:
            _begin_work_item(producer, stage)
    T.ptx_commit_group()
    if producer.team.thread == 0:
        step = T.Select(has_keys, KEYS, item[0])
        store_shared_unfenced(producer.ring.steps, (producer.team.index, stage), step)


@T.macro
def _begin_work_item(producer: Producer, stage: Expr) -> None:
    """Fetch its queries, and ask L2 for the lists of the work item after it."""
    sources, shape = producer.sources, producer.ring.shape
    query, split, group = map(materialize, sources.items.decode(producer.item[0]))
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
    following = producer.item[0] + sources.ctas
    if following < sources.items.count:
        walk.prefetch_lists(producer.walk, materialize(sources.items.decode(following)[0]))


@T.macro
def _prefetch_heads(producer: Producer) -> None:
    sources, team, team_panels = producer.sources, producer.team, producer.team_panels
    following, heads = producer.item[0] + sources.ctas, producer.ring.shape.heads
    if following < sources.items.count:
        query, _, group = map(materialize, sources.items.decode(following))
        first_head, end_head = sources.items.heads_of(group)
        parts = team.threads // heads
        head, part = materialize(first_head + team.thread // parts), team.thread % parts
        if head < end_head:
            for n in tuple(range(0, team_panels.count, parts)):
                if n + part < team_panels.count:
                    l2.prefetch(
                        sources.q.latent, (query, head, (team_panels.first + n + part) * PANEL)
                    )
            if sources.q.dim > LATENT_DIM and team_panels.has_rope and part == 0:
                l2.prefetch(sources.q.rope, (query, head, sources.q.rope.shape[2] - PANEL))


@T.macro
def _in_either_cache(producer: Producer, action: Callable[..., None], stage: Expr) -> None:
    sources = producer.sources
    if sources.extra_cache is None:
        action(producer, sources.cache, sources.lists.first, stage)
    else:
        is_in_first = materialize(T.cast(producer.walk.is_in_first, T.int32))
        if is_in_first != 0:
            action(producer, sources.cache, sources.lists.first, stage)
        else:
            action(producer, sources.extra_cache, sources.lists.extra, stage)


@T.macro
def _fetch_keys(producer: Producer, cache: Cache, key_lists: Lists, stage: Expr) -> None:
    ring, rows, slots = producer.ring, producer.rows, producer.walk.slots(key_lists)
    numbers = [materialize(T.Select(s.exists, T.cast(s.number, T.int32), -1)) for s in slots]
    walk.advance(producer.walk)
    own = [
        materialize(T.shfl_sync(numbers[n * len(slots) // len(rows)], row % 32))
        for n, row in enumerate(rows)
    ]
    keys.fetch(cache, [Slot(n, n >= 0) for n in own], ring.tile(stage), rows, producer.team_panels)
    exists = [materialize(T.cast(T.ballot(number >= 0), T.uint32)) for number in numbers]
    if T.get_thread_binding() == 0:
        for i, word in enumerate(exists):
            store_shared_unfenced(ring.exists, (stage, i), word)


@T.macro
def _prefetch_keys(producer: Producer, cache: Cache, key_lists: Lists, stage: Expr) -> None:
    first, second = producer.walk.slots(key_lists)
    is_first = producer.team.index == 0
    slot = Slot(
        materialize(T.Select(is_first, first.number, second.number)),
        T.Select(is_first, first.exists, second.exists),
    )
    keys.prefetch(cache, slot, producer.team.thread // 32, producer.team.threads // 32)


@T.macro
def _complete_step(producer: Producer, stage: Expr, has_keys: Expr, in_flight: int) -> None:
    """Wait for a stage's copies, dequantise its keys, and signal the consumer."""
    ring, cache = producer.ring, producer.sources.cache
    T.ptx_wait_group(in_flight)
    if cache.format.quantized:
        T.sync_warp()
        if has_keys != 0:
            # WGMMA's accumulator leaves a thread only enough registers for one row at a time.
            at_once = 1 if ring.shape.uses_wgmma else len(producer.rows)
            dequantize(
                cache, ring.tile(stage), producer.rows, producer.team_panels, at_once, ring.arch
            )
    ring.cores.fence()
    ring.filled(stage).arrive()
