"""The CUDA kernel of the losses' backward pass."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs


def scale(given_dtype: str, dtype: str, _arch: str) -> Programs:
    from .scale import scale_program

    return {"scale": partial(scale_program, given_dtype, dtype)}


def every(arch: str, **_: int) -> Programs:
    return scale("bfloat16", "bfloat16", arch)
