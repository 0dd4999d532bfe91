"""Quantises a tile of rows in UB to E4M3, for every op that does.

    scale[r]     = max(max_i |x[r, i]|, min_absmax) / 448, rounded up to a power of two if asked
    values[r, i] = x[r, i] / scale[r], rounded to nearest even

The tile has two stages, so the caller's copies in and out overlap with the arithmetic.
"""

import struct

import tilelang.ascend.language as T
import torch
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import LANES, Scalar, Vector, as_type, hardware_loop, on_pipe
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.fp8 import (
    E4M3_MAX,
    MIN_ABSMAX,
    NAN_SCALE_BITS,
    NAN_VALUE_BITS,
)

STAGES = 2
INPUTS, OUTPUTS, FREE_MUTEX = range(0, 3 * STAGES, STAGES)  # mutexes, one a stage
TILE_VALUES = 8192

INFINITY_BITS = 0x7F800000
_SIGN, _MANTISSA = 2**31, 2**23 - 1


def bits_of(value: float) -> Scalar:
    return T.uint32(*struct.unpack("I", struct.pack("f", value)))


def all_but_sign(width: int = 32) -> Vector:
    """The mask that clears the sign of a float of `width` bits.

    Magnitudes are then compared as integers, where NaN is the largest. The chip's manual does not
    say what a maximum of floats does with NaN.
    """
    return S.vdup(T.uint32(2 ** (width - 1) - 1), "uint32")


def _flipped(vector: Vector, bits: Vector) -> Vector:
    return as_type(S.vxor(as_type(vector, "uint32"), bits), "float32")


class Tile:
    """The buffers in UB, and the steps from `x` to `values` and `scales`.

    The caller fills a stage of `x` under the mutex `INPUTS + stage`, and copies the results out
    under `OUTPUTS + stage`. A `count` of rows or a `width` must be a constant, or come from
    `materialize`.
    """

    def __init__(self, dim: int, dtype: str, min_absmax: float = MIN_ABSMAX) -> None:
        self.dim, self.dtype, self.min_absmax = dim, dtype, min_absmax
        self.bits = T.dtype(dtype).bits
        pitch = ceil_div(dim, LANES) * LANES
        self.rows = min(TILE_VALUES // pitch, LANES)  # so that their scales fit one register
        self.x = T.alloc_shared((STAGES, self.rows, pitch), dtype)
        self.values = T.alloc_shared((STAGES, self.rows, pitch), "float8_e4m3fn")
        self.scales = T.alloc_shared((STAGES, LANES), "float32")
        self.absmax = T.alloc_shared((LANES,), "uint32")
        self.divisors = T.alloc_shared((LANES,), "float32")
        self.reciprocals = T.alloc_shared((LANES,), "float32")

    @inline
    def quantize(self, stage: Scalar, count: Scalar, power_of_two: Scalar) -> None:
        with on_pipe("V", INPUTS + stage, OUTPUTS + stage):
            with T.SimdVF():
                self.find_absmax(stage, count, self.dim)
                S.mem_bar("VST_VLD")
                self.choose_scales(stage, power_of_two)
            self.encode(stage, count, self.dim, power_of_two)

    @inline
    def find_absmax(
        self, stage: Scalar, count: Scalar, width: Scalar, carried: Scalar = None
    ) -> None:
        """Call this in `T.SimdVF`. If `carried` is 1, the maxima include the last call's."""
        row_max = S.alloc_var("uint32")
        zero, magnitude = S.vdup(T.uint32(0), "uint32"), all_but_sign(self.bits)
        for row in hardware_loop(count):
            if carried is None:
                row_max = zero
            else:
                first_lane = S.update_mask(carried)
                row_max = S.vsel(S.vld(self.absmax[row], "BRC_B32"), zero, first_lane)
            for i in hardware_loop(T.ceildiv(width, LANES)):
                inside = S.update_mask(width - i * LANES)
                loaded = as_type(self._load(stage, row, i), "uint32")
                row_max = S.vmax(row_max, S.vand(loaded, magnitude, inside))
            S.vsts(self.absmax[row], S.vcmax(row_max), dist="ONEPT_B32")

    @inline
    def choose_scales(self, stage: Scalar, power_of_two: Scalar) -> None:
        """Call this in `T.SimdVF`, after `find_absmax`. Each lane takes one row."""
        found = self._widened(as_type(S.vld(self.absmax[0]), self.dtype))
        absmax = S.vmaxs(as_type(found, "uint32"), bits_of(self.min_absmax))
        ratio = S.vdiv(as_type(absmax, "float32"), S.vdup(E4M3_MAX, "float32"), precision="exact")
        # Any mantissa but zero carries into the exponent.
        dropped = S.vdup(T.cast(power_of_two * _MANTISSA, "uint32"), "uint32")
        rounded = S.vand(S.vadd(as_type(ratio, "uint32"), dropped), S.vnot(dropped))
        is_nan = S.vcmps(absmax, T.uint32(INFINITY_BITS), op="gt")
        bits = S.vsel(S.vdup(T.uint32(NAN_SCALE_BITS), "uint32"), rounded, is_nan)
        scales = as_type(bits, "float32")
        S.vsts(self.scales[stage, 0], scales)
        S.vsts(self.reciprocals[0], S.vdiv(S.vdup(1.0, "float32"), scales, precision="exact"))
        # An infinite scale gives quotients of zero, whose remainders must not be NaN.
        clamped = S.vmins(bits, bits_of(torch.finfo(torch.float32).max))
        S.vsts(self.divisors[0], as_type(clamped, "float32"))

    @inline
    def encode(self, stage: Scalar, count: Scalar, width: Scalar, power_of_two: Scalar) -> None:
        if power_of_two != 0:
            self._divide(stage, count, width, has_remainder=False)
        else:
            self._divide(stage, count, width, has_remainder=True)

    @inline
    def _divide(self, stage: Scalar, count: Scalar, width: Scalar, has_remainder: bool) -> None:
        """Divide with IEEE's rounding, at a fifth of the cost of TileLang's exact division.

        With a correctly rounded reciprocal, one correction by the exact remainder is enough. The
        remainder is negated, so that -0.0 keeps its sign.
        """
        with T.SimdVF():
            quotient, remainder = S.alloc_var("float32"), S.alloc_var("float32")
            words, sign = S.pset(32), S.vdup(T.uint32(_SIGN), "uint32")
            nan_code = S.vdup(T.uint32(NAN_VALUE_BITS), "uint32")
            for row in hardware_loop(count):
                reciprocal = S.vld(self.reciprocals[row], "BRC_B32")
                if has_remainder:
                    divisor = S.vld(self.divisors[row], "BRC_B32")
                    negated_reciprocal = _flipped(reciprocal, sign)
                for i in hardware_loop(T.ceildiv(width, LANES)):
                    x = self._widened(self._load(stage, row, i))
                    quotient = S.vmul(x, reciprocal)
                    if has_remainder:
                        remainder = _flipped(x, sign)
                        S.vmula(remainder, quotient, divisor)
                        S.vmula(quotient, remainder, negated_reciprocal)
                    # Nothing overflows. What NaN converts to depends on the chip's saturation mode.
                    code = as_type(S.vcvt(quotient, "float8_e4m3fn", words), "uint32")
                    is_nan = S.vcmp(quotient, quotient, words, "ne")
                    rounded = as_type(S.vsel(nan_code, code, is_nan), "float8_e4m3fn")
                    S.vsts(self.values[stage, row, i * LANES], rounded, words, "PK4_B32")

    def _load(self, stage: Scalar, row: Scalar, step: Scalar) -> Vector:
        """A row's `step`-th 64 values, each at the bottom of a 32-bit lane."""
        return S.vld(self.x[stage, row, step * LANES], "NORM" if self.bits == 32 else "UNPK_B16")

    def _widened(self, vector: Vector) -> Vector:
        return vector if self.bits == 32 else S.vcvt(vector, "float32")
