"""The key-major scorer, for the kept blocks of many rows that share their keys.

A team of threads holds one block in registers, and streams past it the queries that kept it. A
query is half the bytes of a 128-key block, so this moves half as much through L2 as gathering each
row's blocks would, and only one GEMM operand comes from shared memory.

A team does not overlap its own GEMM and epilogue. Several share an SM and fill each other's gaps.
"""

from collections.abc import Sequence

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from cann_ops_tilelang._cuda import HOPPER, tiles
from cann_ops_tilelang._cuda.barriers import Team, join_team
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    follow_previous_kernel,
    pinned,
)
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.hisa.cuda import dots, query_ring, work_queue
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.query_ring import Ring
from cann_ops_tilelang.attention.hisa.cuda.shapes import MAX_PIECE_ROWS, STEP_HEADS

# As many as can have 128 registers each.
_THREADS_PER_SM = 512
# With one slab, Hopper needs only 80.
_ONE_SLAB_THREADS = 768


def lists_program(heads: int, dim: int, storage: Storage, tile: int, arch: str) -> Program:
    all_rows, chunk_rows, width = T.dynamic("all_rows, chunk_rows, width")
    values_type, scales_type = storage.parameters()
    groups, counter_count, slot_count = T.dynamic("groups, counter_count, slot_count")
    # A tile is one or two slabs. Each is one GEMM, in which a warp has 16 keys. A tile of 32 keys
    # fills half a slab.
    slab = max(64, tile // 2)
    slabs = 2 if tile >= 128 else 1
    team_threads = 2 * slab
    # Hopper overlaps the GEMMs and epilogues of one CTA's warpgroups better than those of several.
    sm_threads = _ONE_SLAB_THREADS if slabs == 1 and arch == HOPPER else _THREADS_PER_SM
    threads = sm_threads if arch == HOPPER else team_threads
    cta_teams, sm_ctas = threads // team_threads, sm_threads // threads
    batch = STEP_HEADS // heads

    @T.prim_func
    def hisa_score_lists(
        q: T.Tensor((all_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_rows, heads), T.float32),
        first_row: T.int32,
        k: values_type(),
        k_scale: scales_type(),
        scores: T.Tensor((chunk_rows, width), T.float32),
        sms: T.int32,
        counters: T.Tensor((groups, counter_count), T.int32),
        slots: T.Tensor((groups, slot_count), T.int32),
        group_rows: T.int32,
        piece_rows: T.int32,
        columns: T.int32,
    ) -> None:
        with T.Kernel(sms * sm_ctas, threads=threads) as cta:
            T.annotate_min_blocks_per_sm(sm_ctas)
            T.annotate_pass_configs(tiles.UNSEEN_FETCHES)
            team = join_team(team_threads, cta_teams)
            queue = work_queue.Queue(counters, slots, group_rows, piece_rows, columns)
            keys = Keys(k, k_scale)
            ring = query_ring.allocate(q, weights, team, arch)
            # Each team has its own rows of these, and multiplies them by its own queries.
            shape = cta_teams * slab, dim
            staged_keys = T.alloc_shared((slabs, *shape), T.float8_e4m3fn)
            # Not `tiles.operand`: under its passes the ring's elections nest, and never end.
            T.annotate_layout({staged_keys: make_swizzled_layout(staged_keys)})
            slab_keys = [T.alloc_fragment(shape, T.float8_e4m3fn) for _ in range(slabs)]
            products = [tiles.accumulator(shape[0], STEP_HEADS) for _ in range(slabs)]
            offsets = T.alloc_shared((cta_teams, MAX_PIECE_ROWS), T.int32)
            next_ticket = T.alloc_shared((cta_teams,), T.int32)
            ticket = T.alloc_var(T.int32)
            flat_scores = T.reshape(scores, (chunk_rows * width,))
            teams = sms * sm_ctas * cta_teams
            thread = team.thread
            own_key = pinned(_own_key(thread, slab))

            follow_previous_kernel(arch)
            pieces = work_queue.count_pieces(queue)
            ticket = team.index * sms * sm_ctas + cta
            while ticket < work_queue.count_tickets(pieces, teams):
                task = work_queue.redeem(queue, ticket, pieces, teams)
                steps = pinned(T.ceildiv(task.count, batch))
                scale = pinned(keys.scale(task.base, own_key % tile))
                if task.count > 0:
                    for s in tuple(range(slabs)):
                        _fetch_keys(keys, task.base, s, staged_keys, team)
                    if thread < MAX_PIECE_ROWS:
                        row, index = work_queue.read_entry(queue, task, thread)
                        ring.rows[team.index, thread] = first_row + row
                        offsets[team.index, thread] = row * width + index * tile
                T.ptx_commit_group()
                T.ptx_wait_group(0)
                team.sync()
                for stage in tuple(range(ring.stages - 1)):
                    if stage < steps:
                        query_ring.fetch(ring, stage, stage)
                if thread == team_threads - 1:
                    next_ticket[team.index] = work_queue.draw_ticket(queue, teams)
                for s, fragment in enumerate(slab_keys):
                    T.copy(staged_keys[s, :, :], fragment)

                for lap in T.serial(T.ceildiv(steps, ring.stages)):
                    for stage in tuple(range(ring.stages)):
                        step = lap * ring.stages + stage
                        if step < steps:
                            _multiply(slab_keys, ring, stage, products, step, steps, arch)
                            for member in ring.members:
                                offset = offsets[team.index, step * batch + member]
                                weights_row = ring.head_weights, ring.slot(stage), member
                                total = dots.sum_heads(products, weights_row, heads, member)
                                if tile >= 128 or own_key < tile:
                                    flat_scores[pinned(offset + own_key)] = total * scale

                team.sync()
                ticket = next_ticket[team.index]

    return hisa_score_lists


def _own_key(thread: Expr, slab: int) -> Expr:
    """The key of the block whose score this thread ends with."""
    own_slab, row = dots.row_of_lane(thread % 32)
    return own_slab * slab + thread // 32 * 16 + row


@T.macro
def _fetch_keys(keys: Keys, base: Expr, number: int, staged: Buffer, team: Team) -> None:
    """Start to copy the team's slab of that number, 16 bytes a thread."""
    slab, across = staged.shape[1] // team.count, staged.shape[2] // 16
    column = team.thread % across * 16
    for sweep in T.unroll(slab * across // team.threads):
        key = sweep * (team.threads // across) + team.thread // across
        place = number, team.index * slab + key, column
        keys.fetch(keys.index(base, number * slab + key), staged, place)


@T.macro
def _multiply(
    slab_keys: Sequence[Buffer],
    ring: Ring,
    stage: int,
    products: Sequence[Buffer],
    step: Expr,
    steps: Expr,
    arch: str,
) -> None:
    """One step's dot products. Meanwhile, the previous step's stage is refilled."""
    query_ring.wait(ring, stage)
    if arch == HOPPER:
        dots.start(slab_keys, ring.queries, ring.slot(stage), products, arch)
        ring.team.sync()
    if step + ring.stages - 1 < steps:
        query_ring.fetch(ring, (stage - 1) % ring.stages, step + ring.stages - 1)
    if arch != HOPPER:
        dots.start(slab_keys, ring.queries, ring.slot(stage), products, arch)
    tiles.finish_gemms(arch, *products)
