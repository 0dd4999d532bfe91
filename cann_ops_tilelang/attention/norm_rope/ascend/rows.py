"""Some heads of one token, in UB. The maths here runs in `T.SimdVF`.

A row is copied as two pieces, so that the rotated one starts at a register's edge too.
"""

from dataclasses import dataclass

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    Vector,
    below,
    hardware_loop,
    lane_sum,
    materialize,
)
from cann_ops_tilelang._ascend.floats import load_floats
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.norm_rope.form import Form

# Results replace the inputs in UB, so a stage is loaded, used and stored.
STAGES = 3
_STAGE_BYTES, _MOST_HEADS = 16 * 1024, 64


def heads_at_once(form: Form) -> int:
    row_bytes = (form.dim + LANES) * T.dtype(form.dtype).bytes
    return min(2 ** ((_STAGE_BYTES // row_bytes) - 1).bit_length(), _MOST_HEADS)


class WorkItem:
    def __init__(self, form: Form, heads: Scalar, number: Scalar) -> None:
        most = heads_at_once(form)
        per_token = T.ceildiv(heads, most)
        self.token = materialize(T.truncdiv(number, per_token))
        first = materialize((number - self.token * per_token) * most)
        self.count = materialize(T.min(heads - first, most))
        self.heads = slice(first, first + self.count)


class Angles:
    """A token's cosines and sines, in stages."""

    def __init__(self, form: Form, direction: Scalar) -> None:
        self.width, self.direction = form.rope_dim, direction
        shape = STAGES, ceil_div(form.rope_dim, LANES) * LANES
        self.cos, self.sin = (T.alloc_shared(shape, form.angles_dtype) for _ in range(2))

    @inline
    def load(self, stage: Scalar, cos: Buffer, sin: Buffer, item: WorkItem) -> None:
        T.copy(cos[item.token, :], self.cos[stage, : self.width])
        T.copy(sin[item.token, :], self.sin[stage, : self.width])

    @inline
    def rotated(self, values: Vector, stage: Scalar, column: Scalar) -> Vector:
        lane, one = S.vci(0, "int32"), S.vdup(1, "int32")
        is_odd = S.vand(lane, one)
        even_lane = S.vsub(lane, is_odd)
        cos = S.vselr(load_floats(self.cos, (stage, column)), even_lane)
        sin = S.vmuls(S.vselr(load_floats(self.sin, (stage, column)), even_lane), self.direction)
        signed_sin = S.vsel(sin, S.vneg(sin), S.vcmps(is_odd, 0, op="ne"))
        return S.vadd(S.vmul(values, cos), S.vmul(S.vselr(values, S.vxor(lane, one)), signed_sin))


@dataclass(frozen=True)
class Piece:
    staged: Buffer
    first: int
    width: int
    is_rotated: bool

    @property
    def registers(self) -> int:
        return ceil_div(self.width, LANES)

    def of(self, tensor: Buffer, item: WorkItem) -> Buffer:
        return tensor[item.token, item.heads, self.first : self.first + self.width]

    def in_ub(self, stage: Scalar, item: WorkItem) -> Buffer:
        return self.staged[stage, : item.count, : self.width]

    def read(self, stage: Scalar, head: Scalar, column: Scalar, angles: Angles | None) -> Vector:
        """One register of a row, rotated if there are `angles` and this is their piece."""
        values = load_floats(self.staged, (stage, head, column))
        return angles.rotated(values, stage, column) if angles and self.is_rotated else values


def alloc_pieces(form: Form, only_rotated: bool = False) -> tuple[Piece, ...]:
    spans = [(0, form.rope_start, False)] if form.rope_start and not only_rotated else []
    return tuple(
        Piece(_alloc(form, width), first, width, is_rotated)
        for first, width, is_rotated in (*spans, (form.rope_start, form.rope_dim, True))
    )


def _alloc(form: Form, width: int) -> Buffer:
    return T.alloc_shared((STAGES, heads_at_once(form), ceil_div(width, LANES) * LANES), form.dtype)


@T.macro
def load_rows(pieces: tuple[Piece, ...], stage: Scalar, source: Buffer, item: WorkItem) -> None:
    for piece in pieces:
        T.copy(piece.of(source, item), piece.in_ub(stage, item))


@T.macro
def store_rows(pieces: tuple[Piece, ...], stage: Scalar, target: Buffer, item: WorkItem) -> None:
    for piece in pieces:
        T.copy(piece.in_ub(stage, item), piece.of(target, item), l2_cache_ctrl=KEEP_IN_L2)


@T.macro
def mean_product(
    first: tuple[Piece, ...],
    second: tuple[Piece, ...],
    stage: Scalar,
    head: Scalar,
    angles: Angles | None = None,
) -> Vector:
    """Over a whole row, in every lane. `second` is rotated by any `angles`."""
    total = S.alloc_var("float32")
    total = S.vdup(0.0, "float32")
    for one, other in tuple(zip(first, second, strict=True)):
        for i in hardware_loop(one.registers):
            factor = one.read(stage, head, i * LANES, None)
            by = factor if other is one else other.read(stage, head, i * LANES, angles)
            total = S.vadd(total, S.vmul(factor, by, below(i * LANES, one.width)))
    return S.vmuls(lane_sum(total), 1 / (first[-1].first + first[-1].width))


@T.macro
def inverse_rms(pieces: tuple[Piece, ...], stage: Scalar, head: Scalar, eps: Scalar) -> Vector:
    rms = S.vsqrt(S.vadds(mean_product(pieces, pieces, stage, head), eps))
    return S.vdiv(S.vdup(1.0, "float32"), rms, precision="ftz_true")
