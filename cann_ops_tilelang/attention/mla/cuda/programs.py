"""Sparse MLA's CUDA kernels."""

from functools import partial

from cann_ops_tilelang._cuda import AMPERE
from cann_ops_tilelang._programs import Programs


def writer(quantized: bool, index_dtype: str, arch: str) -> Programs:
    from .store import store_program

    return {"store": partial(store_program, quantized, index_dtype, arch)}


def every(arch: str, **_: int) -> Programs:
    """Ampere has no FP8."""
    listed = writer(False, "int64", arch)
    if arch != AMPERE:
        listed["store_fp8"] = writer(True, "int64", arch)["store"]
    return listed
