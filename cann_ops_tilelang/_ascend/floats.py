"""Moves 64 values between UB, where they have any floating-point dtype, and an FP32 register."""

from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar, Vector
from cann_ops_tilelang._ascend.narrowing import narrowed


def load_floats(buffer: Buffer, index: tuple[Scalar, ...], mask: Vector = None) -> Vector:
    """The lanes outside `mask` are zero."""
    address = buffer[index]
    if buffer.dtype != "float32":
        return S.vcvt(S.vld(address, "UNPK_B16"), "float32", mask)
    return S.vld(address) if mask is None else S.vsel(S.vld(address), S.vdup(0.0, "float32"), mask)


def store_floats(buffer: Buffer, index: tuple[Scalar, ...], values: Vector, mask: Vector) -> Vector:
    if buffer.dtype == "float32":
        return S.vsts(buffer[index], values, mask)
    return S.vsts(buffer[index], narrowed(values, str(buffer.dtype)), mask, "PK_B32")
