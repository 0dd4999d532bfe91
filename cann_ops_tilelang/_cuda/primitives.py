"""Small pieces of CUDA that TileLang has no word for."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

Expr = Any  # a TileLang scalar
Buffer = Any  # a TileLang tensor, in any memory

ALL_BITS = T.uint32(0xFFFFFFFF)


@T.macro
def follow_previous_kernel(arch: str) -> None:
    """Let this kernel's launch overlap the end of the one before. Comes before any global access.

    The two selection kernels do without: launched this way after the scorer, they measure slower.
    """
    if arch.startswith(("sm_9", "sm_1")):
        T.pdl_sync()
        T.pdl_trigger()


@T.macro
def pinned(value: Expr) -> Expr:
    """`value`, computed here and once. TileLang would inline it, in 64 bits, into each address."""
    register = T.alloc_var(value.dtype)
    register = value
    return register


def popcount(mask: Expr) -> Expr:
    return T.call_extern(T.int32, "__popc", mask)


def highest_bit(mask: Expr) -> Expr:
    return 31 - T.call_extern(T.int32, "__clz", mask)


def bit(index: Expr) -> Expr:
    return T.uint32(1) << T.cast(index, T.uint32)


def bits_below(count: Expr) -> Expr:
    """A mask of the lowest `count` bits. A count outside `[0, 32]` is clamped."""
    return T.call_extern(T.uint32, "__funnelshift_lc", ALL_BITS, T.uint32(0), T.max(count, 0))


def warp_sum(value: Expr) -> Expr:
    return T.call_extern(value.dtype, "__reduce_add_sync", ALL_BITS, value)


@T.macro
def sum_over_lanes(total: T.Ref, lanes: int) -> None:
    """In place, over each aligned run of `lanes`, which is a power of two."""
    for distance in _distances(lanes):
        total += T.shfl_xor(total, distance)


@T.macro
def max_over_lanes(peak: T.Ref, lanes: int) -> None:
    for distance in _distances(lanes):
        peak = T.max(peak, T.shfl_xor(peak, distance))


def _distances(lanes: int) -> tuple[int, ...]:
    return tuple(1 << step for step in range(lanes.bit_length() - 1))


def fold(first: Expr, second: Expr, quad: Expr, distance: int) -> Expr:
    """Sum two values over two lanes with one shuffle: the lower lane gets `first`."""
    lower = quad & distance == 0
    return T.Select(lower, first, second) + T.shfl_xor(T.Select(lower, second, first), distance)


@T.macro
def warp_running_sum(value: Expr) -> Expr:
    """The sum over this lane and the lower ones."""
    result = T.alloc_var(value.dtype)
    result = value
    for distance in (1, 2, 4, 8, 16):
        lower = T.shfl_up(result, distance)
        if T.get_thread_binding() % 32 >= distance:
            result += lower
    return result


def sync_warps(count: Expr) -> Expr:
    """A barrier for some of the CTA's warps, however many they turn out to be."""
    return T.call_extern("handle", "__barrier_sync_count", 1, 32 * count)


@dataclass(frozen=True)
class Team:
    """Consecutive warps that work by themselves. A CTA has `count` such teams."""

    threads: int
    count: int
    index: Expr

    @property
    def thread(self) -> Expr:
        return T.get_thread_binding() % self.threads

    def sync(self) -> Expr:
        return T.call_extern("handle", "__barrier_sync_count", 1 + self.index, self.threads)


@T.macro
def join_team(threads: int, count: int) -> Team:
    # The shuffle tells the compiler that the index is uniform, and can live in a uniform register.
    index = pinned(T.shfl_sync(T.get_thread_binding() // threads, 0)) if count > 1 else 0
    return Team(threads, count, index)


@T.macro
def fill_shared(table: Buffer, value: int, threads: int) -> None:
    """`T.fill`, for a table of any two sizes."""
    rows, columns = map(int, table.shape)
    for first in T.unroll(0, rows * columns, threads):
        index = first + T.get_thread_binding()
        if index < rows * columns:
            table[index // columns, index % columns] = value


def store_streaming(target: Buffer, index: tuple[Expr, ...], piece: Buffer) -> Expr:
    """Write 16 bytes that L2 should evict first, so that it keeps what will be read again."""
    count = int(piece.shape[0])
    address = T.call_extern("handle", "(uint4*)", T.access_ptr(target[index], "w", count))
    value = T.reinterpret(piece[T.Ramp(0, 1, count)], "uint32x4")
    return T.call_extern("handle", "__stcs", address, value)
