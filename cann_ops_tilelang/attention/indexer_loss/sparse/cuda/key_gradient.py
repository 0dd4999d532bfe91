"""Adds what one query contributes to the gradients of a tile of keys, straight from registers.

    grad_k[slots]^T += (weights * Q)^T A

L2 adds 128 adjacent bytes from one instruction 1.7 times as fast as 32. In this transposed product
eight lanes share a key, and each has two rows of every panel. Which column of Q a row stands for is
free to choose. So they are ordered such that a lane's rows are adjacent columns, which one vector
atomic adds, and the eight lanes' vectors lie side by side.

To be deterministic it adds in fixed point, after a launch in which `raise_bounds` takes its place.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, fixed_point, panels, tiles
from cann_ops_tilelang._cuda.fixed_point import magnitude
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.panels import ROW_LANES, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, lane_index, materialize, warp_index
from cann_ops_tilelang._cuda.tiles import register
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.cta import WARPS, Cta, over_cta
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.plan import THREADS, TILE_KEYS


@dataclass(frozen=True)
class Adder:
    cta: Cta
    weighted: Tile  # `weights * Q`, with its columns reordered
    vector: int  # the values that one atomic instruction adds for each lane
    grad_k: Buffer
    bounds: Buffer
    scales: Buffer  # of a tile's keys if `grad_k` is in fixed point, or else None

    @property
    def values(self) -> int:
        """Of each key, in each lane. Value `n` is its row `n % 2` of panel `n // 2`."""
        return self.cta.form.columns // 32

    def column(self, quad: Expr, n: int) -> Expr:
        """That of Q for which value `n` stands, among the consecutive columns of a warp."""
        return (n // self.vector * 8 + quad) * self.vector + n % self.vector


def new_adder(cta: Cta, arch: str, grad_k: Buffer, bounds: Buffer) -> Adder:
    """Vector atomics exist only for floats, and only from Hopper on."""
    form, is_fixed = cta.form, grad_k.dtype == T.int64
    vector = 1 if is_fixed or not arch.startswith(("sm_9", "sm_1")) else form.columns // 32
    scales = panels.table((TILE_KEYS,), T.float32) if is_fixed else None
    return Adder(cta, panels.allocate(form.heads, form.columns), vector, grad_k, bounds, scales)


@T.macro
def _read_heads(cta: Cta, head: Expr, warp: Expr) -> Buffer:
    """The consecutive columns that a warp will have of one head, times its weight."""
    vectors, given = cta.form.columns // VECTOR // WARPS, T.alloc_local((VECTOR,), T.bfloat16)
    weighted, weight = T.alloc_local((vectors * VECTOR,), T.float32), materialize(cta.weight(head))
    for n in T.unroll(vectors):
        number = warp * vectors + n
        source = cta.q.panel(number // ROW_LANES).vector(head, number % ROW_LANES)
        for i in T.vectorized(VECTOR):
            given[i] = cta.q.vectors[source, i]
        for i in T.unroll(VECTOR):
            weighted[n * VECTOR + i] = T.cast(given[i], T.float32) * weight
    return weighted


def _own_parts(cta: Cta) -> list[tuple[Expr, Expr]]:
    """The arguments of `_read_heads` with which the CTA's threads read all of Q."""
    thread, heads = T.get_thread_binding(), cta.form.heads
    return [
        (thread % heads, first + thread // heads) for first in range(0, WARPS, THREADS // heads)
    ]


@T.macro
def weigh_queries(adder: Adder) -> None:
    reordered = T.alloc_local((VECTOR,), T.float32)
    for head, warp in _own_parts(adder.cta):
        weighted = _read_heads(adder.cta, head, warp)
        for n in tuple(range(adder.values)):
            for quad in T.unroll(8):
                reordered[quad] = weighted[adder.column(quad, n)]
            target = adder.weighted.panel(n // 2).vector(head, 2 * warp + n % 2)
            for i in T.vectorized(VECTOR):
                adder.weighted.vectors[target, i] = reordered[i]


@T.macro
def raise_bounds(cta: Cta, count: Expr, bounds: Buffer) -> None:
    """No column that this query adds to a key exceeds `|G| * heads * max|weights * Q|`."""
    largest = T.alloc_var(T.int32)
    largest = 0
    for head, warp in _own_parts(cta):
        weighted = _read_heads(cta, head, warp)
        for i in T.unroll(weighted.shape[0]):
            largest = T.max(largest, magnitude(weighted[i]))
    factor = materialize(T.reinterpret(over_cta(largest, T.max), T.float32) * cta.form.heads)
    for position in T.serial(T.get_thread_binding(), count * TILE_KEYS, THREADS):
        slot = materialize(cta.slots[cta.row, position])
        bound = materialize(magnitude(cta.scores[cta.row, position] * factor))
        if slot >= 0:
            fixed_point.raise_bound(bounds, slot, bound)
            fixed_point.count_terms(bounds, slot, 1)


@T.macro
def load_scales(adder: Adder, number: Expr) -> None:
    """Those of a tile's keys, if any. A barrier must come before `add`."""
    key = T.get_thread_binding()
    if adder.scales is not None and key < TILE_KEYS:
        slot = materialize(T.max(adder.cta.slot(number, key), 0))
        panels.store_shared_unfenced(adder.scales, (key,), fixed_point.scale_of(adder.bounds, slot))


@T.macro
def add(adder: Adder, gated: Tile, number: Expr) -> None:
    """`gated` is the A of that tile of the list. This waits for all GEMMs."""
    cta, first_column = adder.cta, warp_index() * adder.values * 8
    products = [T.alloc_local((TILE_KEYS // 2,), T.float32) for _ in range(adder.values // 2)]
    slots, values = T.alloc_local((2,), T.int32), T.alloc_local((adder.values,), T.float32)
    for panel, product in enumerate(products):
        own = adder.weighted.panel(panel).within(warp_index() * WARP_ROWS)
        cta.cores.gemm(own.transpose(), gated.transpose(), product, cta.form.heads)
    cta.cores.wait(*products)
    for octet in T.unroll(TILE_KEYS // 8):
        for i in T.vectorized(2):
            slots[i] = cta.slot(number, tiles.own_column(octet, i))
        for i in T.unroll(2):
            scale = 1.0 if adder.scales is None else adder.scales[tiles.own_column(octet, i)]
            for n in tuple(range(adder.values)):
                values[n] = products[n // 2][register(n % 2, octet, i)] * scale
            if (slots[i] >= 0) & (first_column < cta.form.dim):
                for n in tuple(range(0, adder.values, adder.vector)):
                    column = first_column + adder.column(lane_index() // 4, n)
                    _add_atomically(adder, (T.cast(slots[i], T.int64), column), values, n)


def _add_atomically(adder: Adder, index: tiles.Index, values: Buffer, first: int) -> Expr:
    if adder.scales is not None:
        return fixed_point.add(adder.grad_k, index, values[first])
    add = {1: T.atomic_add, 2: T.atomic_addx2, 4: T.atomic_addx4}[adder.vector]
    return add(adder.grad_k[index], values[first])
