"""Warp-level and bit-level operations that TileLang has no word for."""

import operator
from collections.abc import Callable
from typing import Any

import tilelang.language as T

Expr = Any  # a TileLang scalar
Buffer = Any  # a TileLang tensor, in any memory

ALL_BITS = T.uint32(0xFFFFFFFF)
NAN = T.reinterpret(T.uint32(0x7FFFFFFF), T.float32)


def lane_index() -> Expr:
    """Our CTAs have one axis. `T.get_lane_idx` can't assume that, and reads all three."""
    return T.get_thread_binding() % 32


def warp_index() -> Expr:
    return T.get_thread_binding() // 32


@T.macro
def pdl_wait(arch: str) -> None:
    """Programmatic dependent launch (PDL): wait for the kernel before, then trigger the next.

    Up to this wait, a kernel overlaps the end of the one before. So the wait must precede any
    access to what that one may still read or write. Only the wait makes a running kernel's writes
    visible: a fence before its trigger does not. So a kernel may read ahead only what had been
    waited for when it was launched, by a CTA of a kernel in between.

    The indexer's `choose_blocks` and `select_tokens` do without: launched this way after a scorer,
    they measure slower.
    """
    if _has_pdl(arch):
        T.pdl_sync()
        T.pdl_trigger()


@T.macro
def pdl_trigger(arch: str) -> None:
    """Let the next kernel start even before this one has waited for the previous one."""
    if _has_pdl(arch):
        T.pdl_trigger()


def _has_pdl(arch: str) -> bool:
    return arch.startswith(("sm_9", "sm_1"))


@T.macro
def materialize(value: Expr) -> Expr:
    """`value`, computed here and once. TileLang would inline it, in 64 bits, into each address."""
    register = T.alloc_var(value.dtype)
    register = value
    return register


def widen(number: Expr) -> Expr:
    """Zero-extend 32 bits to 64. The product of two such numbers is one instruction."""
    return T.cast(T.cast(number, T.uint32), T.uint64)


def address_of(tensor: Buffer) -> Expr:
    """That of its first element, as a number."""
    first = tensor[(0,) * len(tensor.shape)]
    return T.call_extern(T.uint64, "(uint64_t)", T.access_ptr(first, "r", 1))


def as_pointer(address: Expr) -> Expr:
    return T.call_extern("handle", "(const void*)", address)


def popcount(mask: Expr) -> Expr:
    """Signed, like the counts and indices that it meets."""
    return T.cast(T.popcount(mask), T.int32)


def highest_bit(mask: Expr) -> Expr:
    return 31 - T.call_extern(T.int32, "__clz", mask)


def lowest_bit(mask: Expr) -> Expr:
    return T.call_extern(T.int32, "__ffs", mask) - 1


def bit(index: Expr) -> Expr:
    return T.uint32(1) << T.cast(index, T.uint32)


def bits_below(count: Expr) -> Expr:
    """A mask of the lowest `count` bits. A count outside `[0, 32]` is clamped."""
    return T.call_extern(T.uint32, "__funnelshift_lc", ALL_BITS, T.uint32(0), T.max(count, 0))


@T.macro
def sum_over_lanes(total: T.Ref, lanes: int) -> None:
    """In place, over each aligned group of `lanes`, which is a power of two."""
    for distance in _distances(lanes):
        total += T.shfl_xor(total, distance)


@T.macro
def max_over_lanes(largest: T.Ref, lanes: int) -> None:
    for distance in _distances(lanes):
        largest = T.max(largest, T.shfl_xor(largest, distance))


def _distances(lanes: int) -> tuple[int, ...]:
    return tuple(1 << step for step in range(lanes.bit_length() - 1))


def fold(first: Expr, second: Expr, quad: Expr, distance: int) -> Expr:
    """Sum two values over two lanes with one shuffle: the lower lane gets `first`."""
    lower = quad & distance == 0
    return T.Select(lower, first, second) + T.shfl_xor(T.Select(lower, second, first), distance)


def warp_prefix_sum(value: Expr) -> Expr:
    """The sum over this lane and the lower ones."""
    return _warp_scan(value, operator.add)


def prefix_sum_over_lanes(value: Expr, lanes: int) -> Expr:
    """The same within each aligned group of `lanes`, which is a power of two."""
    return _warp_scan(value, operator.add, lanes)


def warp_prefix_max(value: Expr) -> Expr:
    return _warp_scan(value, T.max)


@T.macro
def _warp_scan(value: Expr, combine: Callable[[Expr, Expr], Expr], lanes: int = 32) -> Expr:
    result = T.alloc_var(value.dtype)
    result = value
    for distance in _distances(lanes):
        lower = T.shfl_up(result, distance)
        if T.get_thread_binding() % lanes >= distance:
            result = combine(result, lower)
    return result


@T.macro
def share_among_warps(
    tables: Buffer, value: Expr, turn: Expr = 0, sync: Callable[[], Expr] = T.sync_threads
) -> Expr:
    """Lane `i` gets the `value` of the last lane of warp `i`, or 0. This holds a barrier.

    `tables` is shared, and `[turns, warps]`. Another barrier must come before a turn's next use.
    """
    lane = lane_index()
    if lane == 31:
        tables[turn, warp_index()] = value
    sync()
    return materialize(T.if_then_else(lane < tables.shape[1], tables[turn, lane], 0))


def of_lower_warps(shared: Expr) -> Expr:
    """What `share_among_warps` gave, in the lanes that stand for the warps below this one."""
    return T.Select(lane_index() < warp_index(), shared, 0)


@T.macro
def search(count: Expr, start_of: Callable[[Expr], Expr], value: Expr) -> Expr:
    """The last of `count` ascending ranges to start at or before `value`."""
    low, high = T.alloc_var(T.int32), T.alloc_var(T.int32)
    low = 0
    high = count - 1
    while low < high:
        middle = materialize((low + high + 1) >> 1)
        if start_of(middle) <= value:
            low = middle
        else:
            high = middle - 1
    return low


@T.macro
def fill_shared(table: Buffer, value: int, threads: int) -> None:
    """`T.fill`, for a table of any two sizes."""
    rows, columns = map(int, table.shape)
    for first in T.unroll(0, rows * columns, threads):
        index = first + T.get_thread_binding()
        if index < rows * columns:
            table[index // columns, index % columns] = value


def store_streaming(target: Buffer, index: tuple[Expr, ...], vector: Buffer) -> Expr:
    """Write 16 bytes that L2 should evict first, so that it keeps what will be read again."""
    count = int(vector.shape[0])
    address = T.call_extern("handle", "(uint4*)", T.access_ptr(target[index], "w", count))
    value = T.reinterpret(vector[T.Ramp(0, 1, count)], "uint32x4")
    return T.call_extern("handle", "__stcs", address, value)
