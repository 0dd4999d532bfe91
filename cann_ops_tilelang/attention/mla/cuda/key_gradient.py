"""The second half of the backward pass: adds each query's share to the gradients of its keys.

A share is `slopes^T @ q + probabilities^T @ grad_out`, summed over the heads on chip. Atomic adds
bound the kernel, and are twice as fast when they hit L2. So a CTA has a *slab* of the columns, and
all queries take their turn at one slab before the next.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, l2, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, pinned
from cann_ops_tilelang._cuda.tiles import HALVES
from cann_ops_tilelang._programs import Program
from cann_ops_tilelang.attention.mla.cache import KEY_DIM, LATENT_DIM
from cann_ops_tilelang.attention.mla.cuda import keys, lists, panels
from cann_ops_tilelang.attention.mla.cuda.panels import PANEL, ROW_LANES, WARP_ROWS, Cores, register
from cann_ops_tilelang.attention.mla.cuda.plan import WEIGHT_KEYS
from cann_ops_tilelang.attention.mla.cuda.query_gradient import weights_parameter

_THREADS = 128
# Eight lanes add 128 adjacent bytes, as L2 takes them fastest.
_LINE = 32
_ROWS_AT_ONCE = 32 // ROW_LANES


def key_gradient_program(group: int, dim: int, arch: str) -> Program:
    slab = 192 if dim == KEY_DIM else 128
    cores = Cores(arch == HOPPER)
    tokens, chunk, slots = T.dynamic("tokens, chunk, slots", T.int64)
    heads = T.dynamic("heads")

    @T.prim_func
    def mla_key_gradient(
        q: keys.heads_parameter("q", tokens, heads, dim),
        indices: lists.indices_parameter(tokens),
        offsets: lists.offsets_parameter(),
        offset_words: T.int32,
        grad_out: keys.heads_parameter("grad_out", tokens, heads, LATENT_DIM),
        weights: weights_parameter(chunk, heads),
        lengths: T.Tensor((chunk,), T.int32),
        grad_keys: T.Tensor((slots, dim), T.float32),
        first: T.int32,
        count: T.int32,
    ) -> None:
        with T.Kernel(
            count, T.ceildiv(heads, group), dim // slab, threads=_THREADS, prelude=l2.PRELUDE
        ) as (own, block, part):
            query, warp_key = pinned(first + own), T.get_thread_binding() // 32 * WARP_ROWS
            picks = lists.Lists(indices, offsets, offset_words, slots)
            factors = panels.allocate(2 * group, slab)
            staged = panels.allocate(2 * group, 2 * WEIGHT_KEYS)
            lines = panels.table((_THREADS // 32 * WARP_ROWS, _LINE + 8), T.float32)
            shares = T.alloc_local((slab // 2,), T.float32)
            own_indices = T.alloc_local((WARP_ROWS // _ROWS_AT_ONCE,), T.int32)
            for kind, source in enumerate((q, grad_out)):
                corner = query, block * group, part * slab
                keys.fetch_heads(
                    source, corner, factors.from_row(kind * group), group, slab, _THREADS
                )
            length, offset = pinned(lengths[own]), lists.offset_of(picks, query)

            step = T.alloc_var(T.int32)
            step = -1
            while step * WEIGHT_KEYS < length:
                keys.await_fetches(cores)
                if (step + 1) * WEIGHT_KEYS < length:
                    for kind in (0, 1):
                        tile = staged.panel((step + 1) % 2).from_row(kind * group)
                        corner = own, step + 1, kind, block * group, 0
                        keys.fetch_heads(weights, corner, tile, group, PANEL, _THREADS)
                if step >= 0:
                    for n in T.unroll(WARP_ROWS // _ROWS_AT_ONCE):
                        own_indices[n] = picks.index(query, step * WEIGHT_KEYS + _added_row(n))
                    own_weights = staged.panel(step % 2).within(warp_key).transpose()
                    cores.multiply(own_weights, factors.transpose(), shares, 2 * group)
                    cores.finish(shares)
                    own_slots = [
                        pinned(picks.slot(own_indices[n], offset))
                        for n in range(WARP_ROWS // _ROWS_AT_ONCE)
                    ]
                    _add(shares, lines, grad_keys, own_slots, part * slab)
                step += 1

    return mla_key_gradient


def _added_row(turn: Expr) -> Expr:
    return (
        T.get_thread_binding() // 32 * WARP_ROWS + turn * _ROWS_AT_ONCE + panels.lane() // ROW_LANES
    )


@T.macro
def _add(
    shares: Buffer, lines: Buffer, grad_keys: Buffer, slots: list[Expr], first_column: Expr
) -> None:
    """Through `lines`, in which each warp has its own rows, padded against bank conflicts."""
    vector = T.alloc_local((4,), T.float32)
    for line in T.unroll(2 * shares.shape[0] // _LINE):
        for octet in T.unroll(_LINE // 8):
            for half in HALVES:
                for i in T.vectorized(2):
                    lines[tiles.own(half, octet, i)] = shares[
                        register(half, line * (_LINE // 8) + octet, i)
                    ]
        T.sync_warp()
        for turn, slot in enumerate(slots):
            for i in T.vectorized(4):
                vector[i] = lines[_added_row(turn), keys.row_lane() * 4 + i]
            if slot >= 0:
                T.atomic_addx4(
                    grad_keys[slot, first_column + line * _LINE + keys.row_lane() * 4], vector[0]
                )
        T.sync_warp()
