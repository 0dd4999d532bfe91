"""The quantiser's CUDA kernel."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs


def quantizer(dim: int, dtype: str, arch: str) -> Programs:
    from .kernel import quantize_program

    return {"rows": partial(quantize_program, dim, dtype, arch)}


def every(arch: str, dim: int = 128, **_: int) -> Programs:
    return quantizer(dim, "bfloat16", arch)
