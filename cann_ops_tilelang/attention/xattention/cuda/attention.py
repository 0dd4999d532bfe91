"""Block-sparse FlashAttention. With `j` over the visible keys of the blocks that the mask keeps:

    out[i] = sum over j of softmax_j(scale * q[i] . k[j]) * v[j]

A softcap passes each score through tanh first, and a sink adds one term to the denominator. A CTA
has one block of queries. It takes keys a tile at a time, which is a block unless heads are wide.

On Hopper the kernel is warp-specialised. A producer warp loads Q, K and V by TMA, each into its own
ring. Each consumer warpgroup has 64 queries and keeps two GEMMs in flight, so that it takes the
softmax of tile n while the tensor cores work on the values of tile n - 1:

    producer       Q  K0  V0   K1  V1            K2  V2
    tensor cores      S0=Q.K0         | S1=Q.K1  O+=P0.V0       | S2=Q.K2  O+=P1.V1
    softmax                    P0     |          P1, rescale O  |          P2, rescale O

Two warpgroups also take turns to issue their GEMMs, which is FlashAttention-3's ping-pong.

On other GPUs every warp both loads, by `cp.async`, and multiplies. K and V have one stage each:

    cp.async   Q  K0 | V0          | K1       | V1          | K2
    compute          | S0=Q.K0, P0 | O+=P0.V0 | S1=Q.K1, P1 | O+=P1.V1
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

# The consumers' named barriers. Warpgroup `g` waits for its turn at `_TURN + g`.
_TURN = FIRST_FREE_BARRIER
_OUTPUT_STAGED = _TURN + 2


@dataclass(frozen=True)
class _Source:
    """One head of Q, K, V or the output, and the shared memory that its tiles pass through."""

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
class _WorkItem:
    """A CTA's block of queries, and all that it needs to attend."""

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
    def block_size(self) -> int:
        return int(self.q.staged.shape[1])

    @property
    def tile_keys(self) -> int:
        return int(self.k.staged.shape[1])

    @property
    def threads(self) -> int:
        """The threads that multiply: a warp for every 16 queries."""
        return 2 * self.block_size

    @property
    def visible(self) -> softmax.Visible:
        """The columns of the cursor's tile that this thread's two rows see."""
        ends = (self.diagonal + tiles.own_row(half) + 1 for half in tiles.HALVES)
        first = self.cursor.tile * self.tile_keys
        return [(T.int32(0), T.min(end, self.k.states.shape[2]) - first) for end in ends]


@dataclass(frozen=True)
class _Registers:
    scores: Buffer
    probabilities: Buffer  # the scores after the softmax, as the second GEMM's operand
    out: Buffer
    softmax_state: Softmax


def attention_program(form: AttentionForm, arch: str) -> Program:
    dtype, dim, value_dim, block_size, capped = form
    sink_count = T.dynamic("sink_count")
    batch, heads, key_heads = T.dynamic("batch, heads, key_heads")
    q_length, k_length, all_rows, k_blocks = T.dynamic("q_length, k_length, all_rows, k_blocks")
    consumer_threads = 2 * block_size
    threads = consumer_threads + ring.PRODUCER_THREADS * (arch == HOPPER)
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
        first_diagonal: T.int32,  # the last key that the first query sees
    ) -> None:
        with T.Kernel(all_rows, threads=threads) as cta:
            softmax.fast_exponentials()
            T.annotate_min_blocks_per_sm(form.ctas_per_sm)
            # CTAs go head by head, so that keys stay in L2. Within a head, the last block of
            # queries comes first, since it sees the most keys.
            q_blocks = T.ceildiv(q_length, block_size)
            flat_head = materialize(T.truncdiv(cta, q_blocks))
            q_block = materialize((flat_head + 1) * q_blocks - 1 - cta)
            batch_index, head, key_head = states.split_head(flat_head, q, k)
            last_query = T.min((q_block + 1) * block_size, q_length) - 1
            seen_tiles = materialize(
                T.min(first_diagonal + last_query, k_length - 1) // tile_keys + 1
            )
            mask_row = materialize(flat_head * q_blocks + q_block)

            queries = tiles.operand(1, block_size, dim, dtype)
            keys = tiles.operand(stages, tile_keys, dim, dtype)
            values = tiles.operand(stages, tile_keys, value_dim, dtype)
            work = _WorkItem(
                q=_Source(states.aligned(q), batch_index, head, queries),
                k=_Source(states.aligned(k), batch_index, key_head, keys),
                v=_Source(states.aligned(v), batch_index, key_head, values),
                out=_Source(out, batch_index, head, queries),
                q_block=q_block,
                cursor=kept_blocks.start(mask, mask_row, block_size // tile_keys, seen_tiles),
                scale=scale,
                cap_scale=cap_scale if capped else None,
                sinks=sinks,
                has_sinks=has_sinks,
                diagonal=first_diagonal + q_block * block_size,
            )
            if arch == HOPPER:
                q_ring = ring.allocate(1, consumer_threads)
                k_ring = ring.allocate(stages, consumer_threads)
                v_ring = ring.allocate(stages, consumer_threads)
                if T.get_thread_binding() < consumer_threads:
                    if short_of_registers:
                        T.set_max_nreg(232, 1)
                    _consume(work, q_ring, k_ring, v_ring)
                else:
                    if short_of_registers:
                        T.set_max_nreg(24, 0)
                    if T.get_thread_binding() < consumer_threads + 32:
                        _produce(work, q_ring, k_ring, v_ring)
            else:
                _attend_with_cp_async(work, arch)

    return xattn_attention


@T.macro
def _allocate(work: _WorkItem) -> _Registers:
    scores = tiles.accumulator(work.block_size, work.tile_keys)
    probabilities = T.alloc_fragment((work.block_size, work.tile_keys), work.q.staged.dtype)
    out = tiles.accumulator(work.block_size, int(work.v.staged.shape[2]))
    T.clear(out)
    softmax_state = softmax.start(work.scale)
    return _Registers(scores, probabilities, out, softmax_state)


@T.macro
def _start_qk(work: _WorkItem, own: _Registers, stage: Expr, arch: str) -> None:
    tiles.start_dots(work.q.staged[0, :, :], work.k.staged[stage, :, :], own.scores, arch)


@T.macro
def _start_pv(work: _WorkItem, own: _Registers, stage: Expr, arch: str) -> None:
    tiles.start_gemm(own.probabilities, work.v.staged[stage, :, :], own.out, arch)


@T.macro
def _cap(work: _WorkItem, scores: Buffer) -> None:
    if work.cap_scale is not None:
        for half in tiles.HALVES:
            for octet in T.unroll(work.tile_keys // 8):
                for i in T.unroll(2):
                    place = tiles.own(half, octet, i)
                    scores[place] = softmax.capped(scores[place], work.cap_scale)


@T.macro
def _softmax_and_advance(work: _WorkItem, own: _Registers) -> None:
    _cap(work, own.scores)
    softmax.update_lazily(own.softmax_state, own.scores, work.visible, every_row=True)
    # This fence keeps the exponentials ahead of the cursor's loop, and so of the wait after it.
    # The compiler would otherwise wait for the PV GEMM first, and lose the overlap.
    T.warpgroup_fence_operand(own.scores, num_regs=work.tile_keys // 2)
    kept_blocks.advance(work.cursor)


@T.macro
def _factor(work: _WorkItem, row: softmax.Row) -> Expr:
    """The factor that normalises a row, with the head's sink added to the denominator."""
    factor = T.alloc_var(T.float32)
    factor = row.factor
    if work.has_sinks != 0 and factor != 0:
        sink = T.fma(-row.origin, work.scale, work.sinks[work.q.head] * LOG2_E)
        factor /= 1 + T.exp2(sink - row.lse)
    return factor


@T.macro
def _store(work: _WorkItem, own: _Registers) -> None:
    factors = tuple(_factor(work, softmax.finish(own.softmax_state, half)) for half in tiles.HALVES)
    locate, barrier = work.out.locator(work.q_block), NamedBarrier(_OUTPUT_STAGED, work.threads)
    tiles.store(own.out, factors, work.out.staged, work.out.states, locate, barrier.sync)


@T.macro
def _produce(work: _WorkItem, queries: ring.Ring, keys: ring.Ring, values: ring.Ring) -> None:
    _load(work.q, work.q_block, queries)
    kept_blocks.advance(work.cursor)
    while work.cursor.tile >= 0:
        _load(work.k, work.cursor.tile, keys)
        _load(work.v, work.cursor.tile, values)
        kept_blocks.advance(work.cursor)


@T.macro
def _load(source: _Source, tile: Expr, stage_ring: ring.Ring) -> None:
    size = source.staged.shape[1]
    stage = ring.producer_acquire(stage_ring)
    tokens = source.states[source.batch, source.head, tile * size : (tile + 1) * size, :]
    ring.load(stage_ring, stage, tokens, source.staged)
    ring.producer_commit(stage_ring, stage)


@T.macro
def _consume(work: _WorkItem, queries: ring.Ring, keys: ring.Ring, values: ring.Ring) -> None:
    own = _allocate(work)
    kept_blocks.advance(work.cursor)
    ring.consumer_wait(queries)
    if work.cursor.tile >= 0:
        _start_qk(work, own, ring.consumer_wait(keys), HOPPER)
        tiles.finish_gemms(HOPPER, own.scores)
        ring.consumer_release(keys)
        _softmax_and_advance(work, own)
        T.copy(own.scores, own.probabilities)

        _pass_turn(work, only_group=1)
        while work.cursor.tile >= 0:
            stage = ring.consumer_wait(keys)
            _take_turn(work)
            _start_qk(work, own, stage, HOPPER)
            _start_pv(work, own, ring.consumer_wait(values), HOPPER)
            _pass_turn(work)
            tiles.finish_gemms(HOPPER, own.scores, still_running=1)
            ring.consumer_release(keys)
            _softmax_and_advance(work, own)
            tiles.finish_gemms(HOPPER, own.out)
            ring.consumer_release(values)
            softmax.rescale_output(own.softmax_state, own.out)
            T.copy(own.scores, own.probabilities)
        _take_turn(work, only_group=0)

        _start_pv(work, own, ring.consumer_wait(values), HOPPER)
        tiles.finish_gemms(HOPPER, own.out)
    _store(work, own)


@T.macro
def _take_turn(work: _WorkItem, only_group: int | None = None) -> None:
    """Two warpgroups issue GEMMs in turn, so that one's softmax overlaps the other's GEMMs."""
    group = T.get_thread_binding() // 128
    if work.threads == 256 and (only_group is None or group == only_group):
        NamedBarrier(_TURN + group, work.threads).sync()


@T.macro
def _pass_turn(work: _WorkItem, only_group: int | None = None) -> None:
    group = T.get_thread_binding() // 128
    if work.threads == 256 and (only_group is None or group == only_group):
        NamedBarrier(_TURN + (group ^ 1), work.threads).arrive()


@T.macro
def _attend_with_cp_async(work: _WorkItem, arch: str) -> None:
    """The values arrive during the QK GEMM, and the next keys during the PV GEMM."""
    own = _allocate(work)
    _fetch(work, work.q, work.q_block)
    kept_blocks.advance(work.cursor)
    if work.cursor.tile >= 0:
        _fetch(work, work.k, work.cursor.tile)
    tiles.await_fetches(arch)
    while work.cursor.tile >= 0:
        _fetch(work, work.v, work.cursor.tile)
        _start_qk(work, own, 0, arch)
        _cap(work, own.scores)
        softmax.update(own.softmax_state, own.scores, work.visible, every_row=True)
        softmax.rescale_output(own.softmax_state, own.out)
        T.copy(own.scores, own.probabilities)
        kept_blocks.advance(work.cursor)
        tiles.await_fetches(arch)
        if work.cursor.tile >= 0:
            _fetch(work, work.k, work.cursor.tile)
        _start_pv(work, own, 0, arch)
        tiles.await_fetches(arch)
    _store(work, own)


@T.macro
def _fetch(work: _WorkItem, source: _Source, tile: Expr) -> None:
    tiles.fetch(source.states, source.locator(tile), source.staged, 0, work.threads)
