"""The dK team, which adds what one query's heads contribute to the gradients of its keys.

    grad_keys[slots] += dS^T Q + P^T dO

It takes a pair of tiles at a time, 16 keys to a warp. dS^T and P^T go into registers, which frees
their place in shared memory for the next pair. Then it goes through the columns in *batches*. Each
batch's atomic adds leave straight from registers, while the next one's GEMMs run.

L2 adds a whole line of 128 bytes much faster than its pieces, but an accumulator gives a key to
only four lanes. So the lanes first exchange values (`_Layout`).
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import fixed_point, mma
from cann_ops_tilelang._cuda.mma import WARP_ROWS
from cann_ops_tilelang._cuda.panels import lane
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES, register
from cann_ops_tilelang.attention.mla.cuda.backward_cta import (
    PAIR_READ,
    PAIR_WRITTEN,
    TEAM_WARPS,
    Shared,
    Work,
    warp_in_team,
)
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM

_PAIR_KEYS = TEAM_WARPS * WARP_ROWS

# Adds to `target[row * WIDTH + COLUMN]` and on. Given that index, the compiler would keep an
# address for each column in registers, for which there is no room.
PRELUDE = r"""
#define ADD_TO_ROW(RED) "{ .reg .b64 at; mad.wide.s32 at, %1, %2, %0; red.global.add." RED "; }" \
    :: "l"(target), "r"(row), "n"(WIDTH * (int)sizeof(*target)), "n"(COLUMN * (int)sizeof(*target))
template <int WIDTH, int COLUMN>
__device__ __forceinline__ void add_to_row(int64_t* target, int row, int64_t a) {
  asm volatile(ADD_TO_ROW("u64 [at + %3], %4"), "l"(a));
}
template <int WIDTH, int COLUMN>
__device__ __forceinline__ void add_to_row(
    float* target, int row, float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 900
  asm volatile(ADD_TO_ROW("v4.f32 [at + %3], {%4, %5, %6, %7}"), "f"(a), "f"(b), "f"(c), "f"(d));
#else
  asm volatile(ADD_TO_ROW("f32 [at + %3], %4; red.global.add.f32 [at + %3 + 4], %5;"
      "red.global.add.f32 [at + %3 + 8], %6; red.global.add.f32 [at + %3 + 12], %7"),
      "f"(a), "f"(b), "f"(c), "f"(d));
#endif
}
"""

# What a step of one key adds to an element's number. A step of one column adds 1.
_KEY = 64


@dataclass(frozen=True)
class _Layout:
    """Which element of a warp's batch each register of each lane holds.

    Each bit of the register's number and of the lane's adds a *weight* to the element's number. An
    *exchange* makes one bit of each trade their weights, and takes one shuffle for two registers.
    """

    vector: int  # the adjacent columns that one atomic add takes
    register_weights: tuple[int, ...]  # as the accumulator has them
    lane_weights: tuple[int, ...]
    exchanges: tuple[tuple[int, int], ...]  # the register's bit, and the lane's

    @property
    def registers(self) -> int:
        return 2 ** len(self.register_weights)

    @property
    def columns(self) -> int:
        return 32 * self.registers // WARP_ROWS

    @property
    def _exchanged(self) -> tuple[list[int], list[int]]:
        of_register, of_lane = list(self.register_weights), list(self.lane_weights)
        for a, b in self.exchanges:
            of_register[a], of_lane[b] = of_lane[b], of_register[a]
        return of_register, of_lane

    def lane_corner(self) -> tuple[Expr, Expr]:
        """The key and the column of this lane's first register, after the exchanges."""
        bits = [(lane() >> bit & 1, weight) for bit, weight in enumerate(self._exchanged[1])]
        key = sum(bit * (weight // _KEY) for bit, weight in bits if weight >= _KEY)
        return key, sum(bit * weight for bit, weight in bits if weight < _KEY)

    def by_key(self) -> dict[int, dict[int, int]]:
        """The register for each key and column, counted from that corner."""
        found: dict[int, dict[int, int]] = {}
        for number in range(self.registers):
            element = sum(w for bit, w in enumerate(self._exchanged[0]) if number >> bit & 1)
            found.setdefault(element // _KEY, {})[element % _KEY] = number
        return found


_QUADS = _KEY, 2 * _KEY, 4 * _KEY
# Eight lanes add 16 bytes each to a line. To get there with one exchange, the sums keep their
# columns in another order: see `stored_column`.
_FP32 = _Layout(
    vector=4,
    register_weights=(1, 8 * _KEY, 2, 16, 32),
    lane_weights=(4, 8, *_QUADS),
    exchanges=((3, 2),),
)
# Sixteen lanes add 8 bytes each. The registers hold only half as many columns.
_FIXED_POINT = _Layout(
    vector=1,
    register_weights=(1, 8 * _KEY, 8, 16),
    lane_weights=(2, 4, *_QUADS),
    exchanges=((0, 2), (2, 3)),
)


def stored_column(column: Expr) -> Expr:
    """Where FP32 sums keep a column. A lane's pairs of two neighbouring octets lie side by side."""
    return column // 16 * 16 + column % 8 // 2 * 4 + column // 8 % 2 * 2 + column % 2


@dataclass(frozen=True)
class Sums:
    """FP32 sums for each key, or with `bounds` those of `fixed_point.py`."""

    grad_keys: Buffer
    bounds: Buffer | None

    @property
    def layout(self) -> _Layout:
        return _FP32 if self.bounds is None else _FIXED_POINT


@dataclass(frozen=True)
class _Warp:
    """A warp, and its 16 keys of the current pair."""

    work: Work
    shared: Shared
    sums: Sums
    accumulator: Buffer
    grad_scores: Buffer  # both are transposed, as the operand A
    probabilities: Buffer
    has_keys: Expr
    slots: dict[int, Expr]  # of the keys that this lane adds to, as in `_Layout.by_key`
    scales: list[Expr]  # of its two rows of the accumulator; 1 unless the sums are in fixed point


@T.macro
def run(work: Work, shared: Shared, sums: Sums) -> None:
    columns = sums.layout.columns
    accumulator = T.alloc_local((sums.layout.registers,), T.float32)
    pair, slot = T.alloc_var(T.int32), T.alloc_var(T.int32)
    # The shuffle tells the compiler that a branch on this is uniform.
    first_key = materialize(T.shfl_sync(warp_in_team() * WARP_ROWS, 0))
    pair = 0
    slot = _own_slot(work, first_key)
    while work.has_step(2 * pair):
        warp = _take_pair(work, shared, sums, accumulator, pair * _PAIR_KEYS + first_key, slot)
        pair += 1
        if work.has_step(2 * pair):
            PAIR_READ.arrive()
        slot = _own_slot(work, pair * _PAIR_KEYS + first_key)
        _start_gemms(warp, 0)
        work.cores.wait(accumulator)
        for batch in T.unroll(1, LATENT_DIM // columns, unroll_factor=1):
            _add_and_multiply(warp, batch)
        for batch in tuple(range(LATENT_DIM // columns, work.cache.dim // columns)):
            _add_and_multiply(warp, batch, is_value=False)
        _add(warp, _take_terms(warp), work.cache.dim // columns - 1)


def _own_slot(work: Work, first_key: Expr) -> Expr:
    """The list's last key stands in for those past it. Adding their zeros spares many branches."""
    position = T.min(first_key + lane() % WARP_ROWS, T.max(work.length - 1, 0))
    return work.slots[work.in_chunk, position]


@T.macro
def _take_pair(
    work: Work, shared: Shared, sums: Sums, accumulator: Buffer, first_key: Expr, slot: Expr
) -> _Warp:
    """Lane `i` has the `slot` of the warp's key `i`.

    A last pair may lack its second tile. Those warps multiply what lies there, but add nothing.
    """
    scales = [1, 1]
    if sums.bounds is not None:
        scale = materialize(fixed_point.scale_of(sums.bounds, slot))
        scales = [materialize(T.shfl_sync(scale, mma.own_row(half))) for half in HALVES]
    corner, _ = sums.layout.lane_corner()
    slots = {key: materialize(T.shfl_sync(slot, corner + key)) for key in sums.layout.by_key()}
    has_keys = materialize(work.length - first_key) > 0
    grad_scores = T.alloc_local((work.shape.heads // 2,), T.bfloat16)
    probabilities = T.alloc_local((work.shape.heads // 2,), T.bfloat16)
    in_pair = warp_in_team() * WARP_ROWS
    step, key = in_pair // work.shape.keys, in_pair % work.shape.keys
    PAIR_WRITTEN.sync()
    mma.ldmatrix_a(shared.grad_scores(step).within(key).transpose(), grad_scores)
    mma.ldmatrix_a(shared.probabilities(step).within(key).transpose(), probabilities)
    return _Warp(
        work, shared, sums, accumulator, grad_scores, probabilities, has_keys, slots, scales
    )


@T.macro
def _add_and_multiply(warp: _Warp, batch: Expr, is_value: bool = True) -> None:
    """Add the batch that is in the accumulator, which meanwhile gets this one."""
    terms = _take_terms(warp)
    _start_gemms(warp, batch, is_value)
    _add(warp, terms, batch - 1)
    warp.work.cores.wait(warp.accumulator)


@T.macro
def _start_gemms(warp: _Warp, batch: Expr, is_value: bool = True) -> None:
    """RoPE's columns are no part of the value, so they lack that term."""
    cores, heads, column = warp.work.cores, warp.work.shape.heads, batch * warp.sums.layout.columns
    q, grad_out = (x.from_column(column).transpose() for x in (warp.shared.q, warp.shared.grad_out))
    cores.gemm(warp.grad_scores, q, warp.accumulator, heads)
    if is_value:
        cores.gemm(warp.probabilities, grad_out, warp.accumulator, heads, add=True)


@T.macro
def _take_terms(warp: _Warp) -> Buffer:
    layout = warp.sums.layout
    terms = T.alloc_local((layout.registers,), T.float32)
    for octet in T.unroll(layout.columns // 8):
        for half in HALVES:
            for i in T.unroll(2):
                own = register(half, octet, i)
                terms[own] = warp.accumulator[own] * warp.scales[half]
    for register_bit, lane_bit in layout.exchanges:
        _exchange(terms, 1 << register_bit, 1 << lane_bit)
    return terms


@T.macro
def _exchange(values: Buffer, registers_apart: int, lanes_apart: int) -> None:
    """Transpose each 2 x 2 matrix of two lanes and two registers."""
    is_upper = lane() & lanes_apart != 0
    for n in T.unroll(values.shape[0] // 2):
        low = n + n // registers_apart * registers_apart
        high = low + registers_apart
        got = materialize(T.shfl_xor(T.Select(is_upper, values[low], values[high]), lanes_apart))
        values[low] = T.Select(is_upper, got, values[low])
        values[high] = T.Select(is_upper, values[high], got)


@T.macro
def _add(warp: _Warp, terms: Buffer, batch: Expr) -> None:
    layout, target = warp.sums.layout, warp.sums.grad_keys
    corner = 0, batch * layout.columns + layout.lane_corner()[1]
    if warp.has_keys:
        for key, registers in tuple(layout.by_key().items()):
            for column in tuple(sorted(registers)[:: layout.vector]):
                values = [terms[registers[column + i]] for i in range(layout.vector)]
                if warp.sums.bounds is not None:
                    values = [fixed_point.rounded(value) for value in values]
                function = f"add_to_row<{int(target.shape[1])}, {column}>"
                T.call_extern(
                    "handle",
                    function,
                    T.access_ptr(target[corner], "rw", 1),
                    warp.slots[key],
                    *values,
                )
