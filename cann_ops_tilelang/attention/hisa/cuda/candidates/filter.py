"""The shortlists of many rows that share their keys. No estimate leaves the SM.

    shortlists[m]        = the low 16 bits of each key n whose estimate passes, in order
    container_ends[m, s] = the number of those n with n >> 16 <= s

A CTA has some neighbouring rows, its *members*, and makes *sweeps* over their keys: two or more
over a sample, to find the thresholds, and one over all keys, to list them. `thresholds` explains
both. A step of a sweep takes a key for each thread:

    step i + 2   block table --> the key's page
    step i + 1   global -cp.async-> shared
    step i       shared -ldmatrix-> registers -GEMM-> count in the histograms, or compare -> masks
    a batch ago  masks --> the shortlists

After the GEMM a thread has a few keys of many rows. At all other times, eight lanes share one row.
The masks pass from one layout to the other through shared memory, and the CTA meets only once for a
*batch* of steps, so that one team's GEMM overlaps another's loads.
"""

from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda import hoisting, panels, tiles
from cann_ops_tilelang._cuda.primitives import (
    ALL_BITS,
    Buffer,
    Expr,
    lane_index,
    materialize,
    pdl_wait,
    share_among_warps,
    warp_index,
)
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import MAX_KEYS, Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.candidates import (
    estimates,
    gather,
    row_lists,
    thresholds,
)
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    CONTAINER_BITS,
    ROW_LANES,
    Sampling,
    cta_threads,
    list_capacity,
)
from cann_ops_tilelang.attention.hisa.cuda.candidates.thresholds import CELL_BITS
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.score import dots
from cann_ops_tilelang.attention.hisa.cuda.shapes import TABLE_LINES

_PRELUDE = (
    gather.PRELUDE
    + estimates.PRELUDE
    + thresholds.PRELUDE
    + row_lists.PRELUDE
    + radix.PRELUDE
    + hoisting.PRELUDE
)
# Each of a row's lanes works out the bound of one cell of a batch.
_BATCH_KEYS = ROW_LANES << CELL_BITS


@dataclass(frozen=True)
class _Row:
    """The row on which this thread works with seven others."""

    number: Expr  # in the chunk
    member: Expr
    begin: Expr
    end: Expr
    search: thresholds.Search


class _Group(NamedTuple):
    """The members that are swept together, and the keys that any of them sees."""

    request: Expr
    begin: Expr
    end: Expr


@dataclass(frozen=True)
class _Filter:
    gatherer: gather.Gatherer
    summed: Buffer
    searches: Buffer  # [members, 4]: the threshold so far, and the range of the row's samples
    histograms: Buffer  # while listing, it stages the shortlists instead
    bounds: Buffer  # [the cells of two batches, members], with each thread's members side by side
    masks: Buffer  # [the steps of two batches, members, warps and padding]
    shortlists: Buffer
    container_ends: Buffer
    candidates: int
    threads: int
    arch: str

    @property
    def members(self) -> int:
        return self.threads // ROW_LANES


def filter_program(dim: int, storage: Storage, settings: Settings, arch: str) -> Program:
    """Without pages, `block_table` is not read."""
    table_rows, chunk_rows, containers = T.dynamic("table_rows, chunk_rows, containers")
    requests, table_width = T.dynamic("requests, table_width")
    values_type, scales_type = storage.parameters()
    threads, paged = cta_threads(arch), storage.page_size is not None
    members, warps = threads // ROW_LANES, threads // 32

    @T.prim_func
    def hisa_filter_keys(
        summed_queries: T.Tensor((chunk_rows, dim), T.float8_e4m3fn),
        k: values_type(),
        k_scale: scales_type(),
        block_table: T.Tensor((requests, table_width), T.int32),
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        cta_rows: T.int32,
        shortlists: T.Tensor((chunk_rows, list_capacity(settings.candidates)), T.uint16),
        container_ends: T.Tensor((chunk_rows, containers), T.int32),
    ) -> None:
        with T.Kernel(T.ceildiv(rows, cta_rows), threads=threads, prelude=_PRELUDE) as cta:
            T.annotate_min_blocks_per_sm(1)
            state = _Filter(
                gatherer=gather.allocate(Keys(k, k_scale), block_table, dim, threads),
                summed=tiles.operand(1, members, dim, T.float8_e4m3fn),
                searches=T.alloc_shared((members, 4), T.int32),
                histograms=T.alloc_shared((members, thresholds.HISTOGRAM_WORDS), T.int32),
                bounds=T.alloc_shared((2 * ROW_LANES, members), T.uint32),
                masks=T.alloc_shared((2 * _BATCH_KEYS // threads, members, warps + 2), T.uint32),
                shortlists=shortlists,
                container_ends=container_ends,
                candidates=settings.candidates,
                threads=threads,
                arch=arch,
            )
            warp_table = T.alloc_shared((1, warps), T.int32)
            origin, chosen = T.alloc_var(T.int32), T.alloc_var(T.int32)
            member = T.get_thread_binding() // ROW_LANES
            own_rows = materialize(T.min(cta_rows, rows - cta * cta_rows))
            number = materialize(cta * cta_rows + T.min(member, own_rows - 1))

            pdl_wait(arch)
            begin, end = (
                materialize(table[field, number] + table[row_table.SHIFT, number])
                for field in (row_table.START, row_table.END)
            )
            row = _Row(number, member, begin, end, thresholds.allocate_search())
            # A row's origin becomes -1 once its group has been swept.
            origin = T.Select(member < own_rows, table[row_table.LISTED_FROM, number], -1)
            chosen = _cta_max(warp_table, origin + 1) - 1
            if chosen >= 0:
                estimates.fetch_summed(state.summed, summed_queries, cta * cta_rows, own_rows)
                tiles.await_fetches(arch)
            while chosen >= 0:
                joins = materialize(origin == chosen)
                before_last = _cta_max(warp_table, T.Select(joins, MAX_KEYS - begin, 0))
                group = _Group(
                    request=chosen if paged else 0,
                    begin=materialize(MAX_KEYS - before_last),
                    end=_cta_max(warp_table, T.Select(joins, end, 0)),
                )
                _list_group(state, group, row, joins)
                origin = T.Select(joins, -1, origin)
                chosen = _cta_max(warp_table, origin + 1) - 1

    return hisa_filter_keys


@T.macro
def _cta_max(warp_table: Buffer, value: Expr) -> Expr:
    """Of values that are not negative."""
    warp_maxima = share_among_warps(warp_table, materialize(T.warp_reduce_max(value)))
    T.sync_threads()
    return materialize(T.warp_reduce_max(warp_maxima))


@T.macro
def _list_group(state: _Filter, group: _Group, row: _Row, joins: Expr) -> None:
    """A row whose shortlist is too short or too long stays `unlisted`, and tries again."""
    sparse, capacity = Sampling.sparse(state.candidates), list_capacity(state.candidates)
    shift, digit = T.alloc_var(T.int32), T.alloc_var(T.int32)
    unlisted, searching = T.alloc_var(T.bool), T.alloc_var(T.bool)
    unlisted = joins
    thresholds.start(row.search, sparse, unlisted)
    shift = sparse.shift
    while T.syncthreads_or(unlisted) != 0:
        hoisting.stop()
        digit = 0
        searching = _prepare_counting(state, row, shift)
        while searching:
            hoisting.stop()
            _count(state, group, shift, digit)
            T.sync_threads()
            thresholds.settle(state.histograms, row.member, row.search, digit, ROW_LANES)
            digit += 1
            searching = _prepare_counting(state, row, shift)
        length = _list(state, group, row, unlisted)
        unlisted = unlisted and (length < state.candidates or length > capacity)
        thresholds.start(row.search, Sampling.full(state.candidates), unlisted)
        shift = 0


@T.macro
def _prepare_counting(state: _Filter, row: _Row, shift: Expr) -> Expr:
    """Returns, after a barrier, whether any member's search is still open."""
    lane = lane_index() % ROW_LANES
    begin, end = thresholds.sample_range(row.begin, row.end, shift)
    T.sync_warp()
    for first in T.unroll(0, thresholds.BINS, 4 * ROW_LANES):
        for i in T.vectorized(4):
            state.histograms[row.member, first + lane * 4 + i] = 0
    if lane == 0:
        state.searches[row.member, 0] = T.cast(row.search.threshold[0], T.int32)
        state.searches[row.member, 1] = begin
        state.searches[row.member, 2] = T.Select(row.search.is_open, end, 0)
    return materialize(T.syncthreads_or(row.search.is_open) != 0)


@T.macro
def _begin_sweep(state: _Filter, group: _Group, first: Expr, shift: Expr, scale: T.Ref) -> None:
    """A sweep takes every `2 ** shift`-th key, from the sample number `first` on."""
    _look_up(state, group, first, shift)
    scale = gather.fetch(state.gatherer)  # noqa: F841, a reference
    _look_up(state, group, first + state.threads, shift)


@T.macro
def _look_up(state: _Filter, group: _Group, first: Expr, shift: Expr) -> None:
    position = materialize(thresholds.sample_position(first + T.get_thread_binding(), shift))
    gather.look_up(state.gatherer, group.request, position)


@T.macro
def _estimate(state: _Filter, group: _Group, first: Expr, shift: Expr, scale: T.Ref) -> Buffer:
    """A step's estimates, as both `estimates.quad_pair` of each of this thread's members."""
    gatherer, arch = state.gatherer, state.arch
    accumulators = [tiles.accumulator(state.threads // 2, state.members) for _ in range(2)]
    pairs = T.alloc_local((state.members // 4, 2), T.uint32)
    dots.load_slabs(gatherer.slabs, gatherer.staged)
    scales = estimates.quad_scales(scale)
    if first + state.threads < group.end >> shift:
        scale = gather.fetch(gatherer)
        _look_up(state, group, first + 2 * state.threads, shift)
    # A slab at a time, to spare registers.
    for half, (slab, accumulator) in enumerate(zip(gatherer.slabs, accumulators, strict=True)):
        dots.start_gemms([slab], state.summed, 0, [accumulator], arch)
        tiles.finish_gemms(arch, accumulator)
        for number in T.unroll(state.members // 4):
            pairs[number, half] = estimates.quad_pair(accumulator, scales, half, number)
    return pairs


@T.macro
def _count(state: _Filter, group: _Group, shift: Expr, digit: Expr) -> None:
    """Sweep the samples, and fill the histograms of the open searches."""
    search = T.alloc_local((4,), T.int32)
    first, scale = T.alloc_var(T.int32), T.alloc_var(T.float32)
    first = (group.begin >> shift) // 4 * 4
    _begin_sweep(state, group, first, shift, scale)
    while first < group.end >> shift:
        pairs = _estimate(state, group, first, shift, scale)
        sample = materialize(first + T.get_thread_binding() // 4 * 4)
        for number in T.unroll(state.members // 4):
            member = estimates.own_member(number)
            for i in T.vectorized(4):
                search[i] = state.searches[member, i]
            thresholds.count(
                state.histograms,
                member,
                T.cast(search[0], T.uint32),
                digit,
                [pairs[number, 0], pairs[number, 1]],
                sample << shift,
                exists=materialize(radix.column_range(sample, search[1], search[2])),
            )
        first += state.threads


@T.macro
def _list(state: _Filter, group: _Group, row: _Row, takes_part: Expr) -> Expr:
    """Sweep all keys, and write the shortlists. Returns the length of this row's."""
    staged = T.view(state.histograms, (state.members, 2 * thresholds.HISTOGRAM_WORDS), T.uint16)
    own = row_lists.begin(state.shortlists, row.number, staged, row.member)
    first, scale = T.alloc_var(T.int32), T.alloc_var(T.float32)
    begin, end = materialize(group.begin // _BATCH_KEYS * _BATCH_KEYS), group.end
    own_end = materialize(T.Select(takes_part, row.end, 0))
    first = begin
    _begin_sweep(state, group, first, 0, scale)
    _write_bounds(state, row, first)
    while first < end + _BATCH_KEYS:
        if first % _BATCH_KEYS == 0:
            T.sync_threads()
            _write_bounds(state, row, first + _BATCH_KEYS)
        if first < end:
            _write_masks(state, _estimate(state, group, first, 0, scale), first)
        earlier = materialize(first - _BATCH_KEYS)
        first += state.threads
        if earlier >= begin:
            _append(state, own, row, earlier, own_end)
            last = earlier + state.threads >= T.min(end, (earlier | 2**CONTAINER_BITS - 1) + 1)
            if takes_part and last:
                state.container_ends[row.number, earlier >> CONTAINER_BITS] = own.length
    row_lists.flush(own)
    return own.length


@T.macro
def _write_bounds(state: _Filter, row: _Row, batch: Expr) -> None:
    position = materialize(batch + (lane_index() % ROW_LANES << CELL_BITS))
    member = row.member
    place = member % 8 // 2 * (state.members // 4) + member // 8 * 2 + member % 2
    cell = materialize((position >> CELL_BITS) % (2 * ROW_LANES))
    panels.store_shared_unfenced(
        state.bounds, (cell, place), thresholds.bound_at(row.search, position)
    )


@T.macro
def _write_masks(state: _Filter, pairs: Buffer, first: Expr) -> None:
    """A warp's 32 keys make one word for each member."""
    own_members, lane = state.members // 4, lane_index()
    bounds = T.alloc_local((own_members,), T.uint32)
    cell = materialize((first + T.get_thread_binding() >> CELL_BITS) % (2 * ROW_LANES))
    step = materialize(first // state.threads % state.masks.shape[0])
    for number in T.unroll(0, own_members, 4):
        for i in T.vectorized(4):
            bounds[number + i] = state.bounds[cell, lane % 4 * own_members + number + i]
    for eight in tuple(range(0, own_members, 8)):
        numbers = [eight + i // 2 for i in range(16)]
        nibbles = thresholds.at_least(
            [pairs[number, i % 2] for i, number in enumerate(numbers)],
            [bounds[number] for number in numbers],
        )
        # From eight members of the quad's keys, to one member of all eight quads' keys.
        place = step, estimates.own_member(eight + lane // 4), warp_index()
        panels.store_shared_unfenced(state.masks, place, radix.regroup(nibbles, lane_stride=4))


@T.macro
def _append(state: _Filter, own: row_lists.RowList, row: _Row, first: Expr, end: Expr) -> None:
    packs, lane = state.members // 32, lane_index() % ROW_LANES
    masks = T.alloc_local((packs,), T.uint32)
    step = materialize(first // state.threads % state.masks.shape[0])
    own_first = materialize(first + lane * packs * 32)
    for pack in T.vectorized(packs):
        masks[pack] = state.masks[step, row.member, lane * packs + pack]
    passes_nan = thresholds.passes_nan(row.search, own_first)
    for pack in T.unroll(packs):
        masks[pack] = T.Select(passes_nan, ALL_BITS, masks[pack])
        masks[pack] &= radix.column_range(own_first + pack * 32, row.begin, end)
    row_lists.append(own, masks, own_first)
