"""Block-sparse attention: a CTA has one block of queries, and visits the key blocks that it keeps.

It takes them a *tile* at a time, which is a whole block unless the heads are wide.

On Hopper one warp loads by TMA. Each warpgroup keeps two GEMMs in flight, the next tile's scores
and the last tile's output, and takes the softmax under the second. Other GPUs use `cp.async`.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, LOG2_E, ring, softmax, tiles
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.softmax import Softmax
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.xattention.cuda import kept_blocks, states
from cann_ops_tilelang.attention.xattention.cuda.kept_blocks import Cursor
from cann_ops_tilelang.attention.xattention.cuda.plan import AttentionForm

# The barriers of the warps that multiply. Each of two warpgroups has a `_TURN` of its own.
_TURN = FIRST_FREE_BARRIER
_OUTPUT_STAGED = _TURN + 2


@dataclass(frozen=True)
class _Source:
    """One head of Q, K or V, and the stages that its tiles pass through."""

    states: Buffer
    batch: Expr
    head: Expr
    staged: Buffer

    def locator(self, tile: Expr) -> tiles.Locate:
        length, first = self.states.shape[2], tile * self.staged.shape[1]
        return lambda row: (
            (self.batch, self.head, T.min(first + row, length - 1)),
            first + row < length,
        )


@dataclass(frozen=True)
class _Work:
    q: _Source
    k: _Source
    v: _Source
    out: _Source
    q_block: Expr
    cursor: Cursor
    scale: Expr
    cap_scale: Expr | None
    sinks: Buffer
    has_sinks: Expr
    diagonal: Expr  # the last key that the block's first query sees

    @property
    def size(self) -> int:
        return int(self.q.staged.shape[1])

    @property
    def tile_keys(self) -> int:
        return int(self.k.staged.shape[1])

    @property
    def threads(self) -> int:
        """Those that multiply: a warp for every 16 queries."""
        return 2 * self.size

    @property
    def visible(self) -> softmax.Visible:
        """In the cursor's tile."""
        ends = (self.diagonal + tiles.own_row(half) + 1 for half in tiles.HALVES)
        first = self.cursor.tile * self.tile_keys
        return [(T.int32(0), T.min(end, self.k.states.shape[2]) - first) for end in ends]


@dataclass(frozen=True)
class _Registers:
    scores: Buffer
    weights: Buffer  # the scores after the softmax, as the second GEMM's operand
    out: Buffer
    rows: Softmax


def attention_program(form: AttentionForm, arch: str) -> Program:
    dtype, dim, value_dim, block_size, capped = form
    sink_count = T.dynamic("sink_count")
    batch, heads, key_heads = T.dynamic("batch, heads, key_heads")
    q_length, k_length, all_rows, k_blocks = T.dynamic("q_length, k_length, all_rows, k_blocks")
    math_threads = 2 * block_size
    threads = math_threads + ring.PRODUCER_THREADS * (arch == HOPPER)
    stages, tile_keys = form.stages(arch), form.tile_keys(arch)
    short_of_registers = threads * form.ctas_per_sm > 256

    @T.prim_func
    def xattn_attention(
        q: states.parameter("q", (batch, heads, q_length, dim), dtype),
        k: states.parameter("k", (batch, key_heads, k_length, dim), dtype),
        v: states.parameter("v", (batch, key_heads, k_length, value_dim), dtype),
        mask: T.Tensor((all_rows, k_blocks), T.uint8),
        out: T.Tensor((batch, heads, q_length, value_dim), dtype),
        sinks: T.Tensor((sink_count,), T.float32),
        has_sinks: T.int32,
        scale: T.float32,
        cap_scale: T.float32,
        offset: T.int32,  # the last key that the first query sees
    ) -> None:
        with T.Kernel(all_rows, threads=threads) as cta:
            softmax.fast_exponentials()
            T.annotate_min_blocks_per_sm(form.ctas_per_sm)
            # Head by head, so that keys stay in L2, and in each the longest rows first.
            q_blocks = T.ceildiv(q_length, block_size)
            any_head = materialize(T.truncdiv(cta, q_blocks))
            q_block = materialize((any_head + 1) * q_blocks - 1 - cta)
            item, head, key_head = states.split_head(any_head, q, k)
            last_query = T.min((q_block + 1) * block_size, q_length) - 1
            seen_tiles = materialize(T.min(offset + last_query, k_length - 1) // tile_keys + 1)
            mask_row = materialize(any_head * q_blocks + q_block)

            queries = tiles.operand(1, block_size, dim, dtype)
            keys = tiles.operand(stages, tile_keys, dim, dtype)
            values = tiles.operand(stages, tile_keys, value_dim, dtype)
            work = _Work(
                _Source(states.aligned(q), item, head, queries),
                _Source(states.aligned(k), item, key_head, keys),
                _Source(states.aligned(v), item, key_head, values),
                _Source(out, item, head, queries),
                q_block,
                kept_blocks.start(mask, mask_row, block_size // tile_keys, seen_tiles),
                scale,
                cap_scale if capped else None,
                sinks,
                has_sinks,
                offset + q_block * block_size,
            )
            if arch == HOPPER:
                rings = [ring.allocate(count, math_threads) for count in (1, stages, stages)]
                if T.get_thread_binding() < math_threads:
                    if short_of_registers:
                        T.set_max_nreg(232, 1)
                    _attend_from_rings(work, *rings)
                else:
                    if short_of_registers:
                        T.set_max_nreg(24, 0)
                    if T.get_thread_binding() < math_threads + 32:
                        _fill_rings(work, *rings)
            else:
                _fetch_and_attend(work, arch)

    return xattn_attention


@T.macro
def _allocate(work: _Work) -> _Registers:
    scores = tiles.accumulator(work.size, work.tile_keys)
    weights = T.alloc_fragment((work.size, work.tile_keys), work.q.staged.dtype)
    out = tiles.accumulator(work.size, int(work.v.staged.shape[2]))
    T.clear(out)
    rows = softmax.start(work.scale)
    return _Registers(scores, weights, out, rows)


@T.macro
def _start_scores(work: _Work, own: _Registers, stage: Expr, arch: str) -> None:
    tiles.start_dots(work.q.staged[0, :, :], work.k.staged[stage, :, :], own.scores, arch)


@T.macro
def _start_output(work: _Work, own: _Registers, stage: Expr, arch: str) -> None:
    tiles.start_gemm(own.weights, work.v.staged[stage, :, :], own.out, arch)


@T.macro
def _cap(work: _Work, scores: Buffer) -> None:
    if work.cap_scale is not None:
        for half in tiles.HALVES:
            for octet in T.unroll(work.tile_keys // 8):
                for i in T.unroll(2):
                    place = tiles.own(half, octet, i)
                    scores[place] = softmax.capped(scores[place], work.cap_scale)


@T.macro
def _weigh_and_advance(work: _Work, own: _Registers) -> None:
    _cap(work, own.scores)
    softmax.update_lazily(own.rows, own.scores, work.visible, every_row=True)
    # Held ahead of the cursor's loop, the exponentials stay ahead of any wait that follows it.
    # The compiler would otherwise wait for the output's GEMM first.
    T.warpgroup_fence_operand(own.scores, num_regs=work.tile_keys // 2)
    kept_blocks.advance(work.cursor)


@T.macro
def _factor(work: _Work, row: softmax.Row) -> Expr:
    """What normalises a row, once the head's sink has taken its share."""
    factor = T.alloc_var(T.float32)
    factor = row.factor
    if work.has_sinks != 0 and factor != 0:
        sink = T.fma(-row.origin, work.scale, work.sinks[work.q.head] * LOG2_E)
        factor /= 1 + T.exp2(sink - row.lse)
    return factor


@T.macro
def _store(work: _Work, own: _Registers) -> None:
    factors = tuple(_factor(work, softmax.finish(own.rows, half)) for half in tiles.HALVES)
    locate, barrier = work.out.locator(work.q_block), NamedBarrier(_OUTPUT_STAGED, work.threads)
    tiles.store(own.out, factors, work.out.staged, work.out.states, locate, barrier.sync)


@T.macro
def _fill_rings(work: _Work, queries: ring.Ring, keys: ring.Ring, values: ring.Ring) -> None:
    _load(work.q, work.q_block, queries)
    kept_blocks.advance(work.cursor)
    while work.cursor.tile >= 0:
        _load(work.k, work.cursor.tile, keys)
        _load(work.v, work.cursor.tile, values)
        kept_blocks.advance(work.cursor)


@T.macro
def _load(source: _Source, tile: Expr, slots: ring.Ring) -> None:
    size = source.staged.shape[1]
    stage = ring.producer_acquire(slots)
    tokens = source.states[source.batch, source.head, tile * size : (tile + 1) * size, :]
    ring.load(slots, stage, tokens, source.staged)
    ring.producer_commit(slots, stage)


@T.macro
def _attend_from_rings(work: _Work, queries: ring.Ring, keys: ring.Ring, values: ring.Ring) -> None:
    own = _allocate(work)
    kept_blocks.advance(work.cursor)
    ring.consumer_wait(queries)
    if work.cursor.tile >= 0:
        _start_scores(work, own, ring.consumer_wait(keys), HOPPER)
        tiles.finish_gemms(HOPPER, own.scores)
        ring.consumer_release(keys)
        _weigh_and_advance(work, own)
        T.copy(own.scores, own.weights)

        _pass_turn(work, only_group=1)
        while work.cursor.tile >= 0:
            stage = ring.consumer_wait(keys)
            _take_turn(work)
            _start_scores(work, own, stage, HOPPER)
            _start_output(work, own, ring.consumer_wait(values), HOPPER)
            _pass_turn(work)
            tiles.finish_gemms(HOPPER, own.scores, still_running=1)
            ring.consumer_release(keys)
            _weigh_and_advance(work, own)
            tiles.finish_gemms(HOPPER, own.out)
            ring.consumer_release(values)
            softmax.rescale_output(own.rows, own.out)
            T.copy(own.scores, own.weights)
        _take_turn(work, only_group=0)

        _start_output(work, own, ring.consumer_wait(values), HOPPER)
        tiles.finish_gemms(HOPPER, own.out)
    _store(work, own)


@T.macro
def _take_turn(work: _Work, only_group: int | None = None) -> None:
    """Two warpgroups start their GEMMs in turn, so that one's softmax meets the other's GEMMs."""
    group = T.get_thread_binding() // 128
    if work.threads == 256 and (only_group is None or group == only_group):
        NamedBarrier(_TURN + group, work.threads).sync()


@T.macro
def _pass_turn(work: _Work, only_group: int | None = None) -> None:
    group = T.get_thread_binding() // 128
    if work.threads == 256 and (only_group is None or group == only_group):
        NamedBarrier(_TURN + (group ^ 1), work.threads).arrive()


@T.macro
def _fetch_and_attend(work: _Work, arch: str) -> None:
    """Values arrive during the scores' GEMM, and the next keys during the output's."""
    own = _allocate(work)
    _fetch(work, work.q, work.q_block)
    kept_blocks.advance(work.cursor)
    if work.cursor.tile >= 0:
        _fetch(work, work.k, work.cursor.tile)
    tiles.await_fetches(arch)
    while work.cursor.tile >= 0:
        _fetch(work, work.v, work.cursor.tile)
        _start_scores(work, own, 0, arch)
        _cap(work, own.scores)
        softmax.update(own.rows, own.scores, work.visible, every_row=True)
        softmax.rescale_output(own.rows, own.out)
        T.copy(own.scores, own.weights)
        kept_blocks.advance(work.cursor)
        tiles.await_fetches(arch)
        if work.cursor.tile >= 0:
            _fetch(work, work.k, work.cursor.tile)
        _start_output(work, own, 0, arch)
        tiles.await_fetches(arch)
    _store(work, own)


@T.macro
def _fetch(work: _Work, source: _Source, tile: Expr) -> None:
    tiles.fetch(source.states, source.locator(tile), source.staged, 0, work.threads)
