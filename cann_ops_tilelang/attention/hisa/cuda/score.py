"""Stages 2a and 3: score pooled keys, or the keys of kept blocks, on FP8 tensor cores.

A team of threads holds one tile of keys in registers, and streams past it the queries that need
it. A query is half the bytes of a 128-key block, so this moves half as much through L2 as
gathering each row's blocks would, and only one GEMM operand comes from shared memory. Keys lie on
the GEMM's M axis and heads on N, which keeps the sum over heads within four lanes.

A team does not overlap its own GEMM and epilogue. Several share an SM and fill each other's gaps.
"""

from collections.abc import Sequence

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from cann_ops_tilelang._cuda import HOPPER
from cann_ops_tilelang._cuda.barriers import Team, join_team
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    fold,
    follow_previous_kernel,
    pinned,
)
from cann_ops_tilelang._cuda.tiles import accumulator
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.hisa.cuda import query_ring, work_queue
from cann_ops_tilelang.attention.hisa.cuda.geometry import block_start
from cann_ops_tilelang.attention.hisa.cuda.plan import MAX_PIECE_ROWS
from cann_ops_tilelang.attention.hisa.cuda.query_ring import STEP_HEADS, Ring

# As many as can have 128 registers each.
_THREADS_PER_SM = 512


def score_program(heads: int, dim: int, tile: int, arch: str, name: str) -> Program:
    all_rows, keys, chunk_rows, width = T.dynamic("all_rows, keys, chunk_rows, width")
    groups, counter_count, slot_count = T.dynamic("groups, counter_count, slot_count")
    # A tile is one or two slabs. Each is one GEMM, in which a warp has 16 keys. A tile of 32 keys
    # fills half a slab.
    slab = max(64, tile // 2)
    slabs = 2 if tile >= 128 else 1
    team_threads = 2 * slab
    # Hopper overlaps the GEMMs and epilogues of one CTA's warpgroups better than those of several.
    threads = _THREADS_PER_SM if arch == HOPPER else team_threads
    cta_teams, sm_ctas = threads // team_threads, _THREADS_PER_SM // threads
    batch = STEP_HEADS // heads

    @T.prim_func
    def hisa_score(
        q: T.Tensor((all_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_rows, heads), T.float32),
        first_row: T.int32,
        k: T.Tensor((keys, dim), T.float8_e4m3fn),
        k_scale: T.Tensor((keys,), T.float32),
        scores: T.Tensor((chunk_rows, width), T.float32),
        sms: T.int32,
        counters: T.Tensor((2, groups, counter_count), T.int32),
        slots: T.Tensor((groups, slot_count), T.int32),
        group_rows: T.int32,
        piece_rows: T.int32,
        half: T.int32,
        tiles: T.int32,
    ) -> None:
        with T.Kernel(sms * sm_ctas, threads=threads, name=name) as cta:
            T.annotate_min_blocks_per_sm(sm_ctas)
            team = join_team(team_threads, cta_teams)
            queue = work_queue.Queue(counters, slots, group_rows, piece_rows, half, tiles)
            ring = query_ring.allocate(q, weights, team, arch)
            # Each team has its own rows of these, and multiplies them by its own queries.
            shape = cta_teams * slab, dim
            staged_keys = [T.alloc_shared(shape, T.float8_e4m3fn) for _ in range(slabs)]
            slab_keys = [T.alloc_fragment(shape, T.float8_e4m3fn) for _ in range(slabs)]
            dots = [accumulator(shape[0], STEP_HEADS) for _ in range(slabs)]
            T.annotate_layout({staged: make_swizzled_layout(staged) for staged in staged_keys})
            offsets = T.alloc_shared((cta_teams, MAX_PIECE_ROWS), T.int32)
            next_ticket = T.alloc_shared((cta_teams,), T.int32)
            ticket = T.alloc_var(T.int32)
            flat_scores = T.reshape(scores, (chunk_rows * width,))
            teams = sms * sm_ctas * cta_teams
            thread = team.thread
            own_key = pinned(_key_after_folds(thread, slab))

            follow_previous_kernel(arch)
            pieces = work_queue.count_pieces(queue)
            ticket = team.index * sms * sm_ctas + cta
            while ticket < work_queue.count_tickets(pieces, teams):
                task = work_queue.redeem(queue, ticket, pieces, teams)
                steps = pinned(T.ceildiv(task.count, batch))
                first_key = block_start(task.tile, tile)
                scale = k_scale[pinned(T.min(first_key + own_key, keys - 1))]
                if task.count > 0:
                    if thread < MAX_PIECE_ROWS:
                        row, index = work_queue.read_entry(queue, task, thread)
                        ring.rows[team.index, thread] = first_row + row
                        offsets[team.index, thread] = row * width + index * tile
                    for s, staged in enumerate(staged_keys):
                        _stage_keys(k, first_key + s * slab, staged, team)
                team.sync()
                for stage in tuple(range(ring.stages - 1)):
                    if stage < steps:
                        query_ring.fetch(ring, stage, stage)
                if thread == team_threads - 1:
                    next_ticket[team.index] = work_queue.draw_ticket(queue, teams)
                for staged, fragment in zip(staged_keys, slab_keys, strict=True):
                    T.copy(staged, fragment)

                for lap in T.serial(T.ceildiv(steps, ring.stages)):
                    for stage in tuple(range(ring.stages)):
                        step = lap * ring.stages + stage
                        if step < steps:
                            _multiply(slab_keys, ring, stage, dots, step, steps, arch)
                            for member in ring.members:
                                offset = offsets[team.index, step * batch + member]
                                total = _sum_heads(dots, ring, stage, member)
                                if tile >= 128 or own_key < tile:
                                    flat_scores[pinned(offset + own_key)] = total * scale

                team.sync()
                ticket = next_ticket[team.index]

    return hisa_score


def _key_after_folds(thread: Expr, slab: int) -> Expr:
    """The key of the tile whose score `_sum_heads` leaves with this thread.

    A quad has two rows of each slab's accumulator. The folds give one to each of its lanes.
    """
    warp, quad, own_slab, half = thread // 32, thread % 32 // 4, thread % 4 // 2, thread % 2
    return own_slab * slab + warp * 16 + half * 8 + quad


@T.macro
def _stage_keys(k: Buffer, first_key: Expr, staged: Buffer, team: Team) -> None:
    """Copy the team's slab, 16 bytes a thread. Past the end of `k`, its last key repeats."""
    slab, across = staged.shape[0] // team.count, staged.shape[1] // 16
    column = team.thread % across * 16
    for sweep in T.unroll(slab * across // team.threads):
        key = sweep * (team.threads // across) + team.thread // across
        source = pinned(T.min(first_key + key, k.shape[0] - 1))
        for i in T.vectorized(16):
            staged[team.index * slab + key, column + i] = k[source, column + i]


@T.macro
def _multiply(
    slab_keys: Sequence[Buffer],
    ring: Ring,
    stage: int,
    dots: Sequence[Buffer],
    step: Expr,
    steps: Expr,
    arch: str,
) -> None:
    """One step's dot products. Meanwhile, the previous step's stage is refilled."""
    options = {"transpose_B": True, "policy": T.GemmWarpPolicy.FullRow, "clear_accum": True}
    query_ring.wait(ring, stage)
    if arch == HOPPER:
        for keys, product in zip(slab_keys, dots, strict=True):
            T.wgmma_gemm(keys, ring.queries[ring.slot(stage), :, :], product, **options)
        ring.team.sync()
    if step + ring.stages - 1 < steps:
        query_ring.fetch(ring, (stage - 1) % ring.stages, step + ring.stages - 1)
    if arch == HOPPER:
        T.wait_wgmma(0)
        for product in dots:
            T.warpgroup_fence_operand(product, num_regs=STEP_HEADS // 2)
    else:
        for keys, product in zip(slab_keys, dots, strict=True):
            T.gemm(keys, ring.queries[ring.slot(stage), :, :], product, **options)


@T.macro
def _sum_heads(dots: Sequence[Buffer], ring: Ring, stage: int, member: int) -> Expr:
    """One query's weighted sum of rectified dot products, for one key in each thread.

    Four lanes share two keys of each slab, and each has two of every eight heads. The order of the
    sum is the same wherever a key lies, so equal keys tie exactly.
    """
    pair = T.alloc_local((2,), T.float32)
    sums = T.alloc_local((len(dots), 2), T.float32)
    quad = ring.team.thread % 4
    for s, key in T.grid(len(dots), 2):
        sums[s, key] = 0
    for octet in T.unroll(ring.heads // 8):
        for i in T.vectorized(2):
            pair[i] = ring.head_weights[ring.slot(stage), member, octet * 8 + quad * 2 + i]
        for s, product in enumerate(dots):
            for key in T.unroll(2):
                for i in T.unroll(2):
                    # Every thread has its own element in the register of this one.
                    dot = product[key * 8, member * ring.heads + octet * 8 + i]
                    sums[s, key] = T.fma(pair[i], T.max(dot, 0), sums[s, key])
    for s in T.unroll(len(dots)):
        sums[s, 0] = fold(sums[s, 0], sums[s, 1], quad, 1)
    total = fold(sums[0, 0], sums[len(dots) - 1, 0], quad, 2)
    return total
