"""The CUDA kernel of the losses' backward pass."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs


def scale(given: tuple[bool, bool, bool], dtype: str, weights_dtype: str, _arch: str) -> Programs:
    from .scale import scale_program

    return {"scale": partial(scale_program, given, dtype, weights_dtype)}


def every(arch: str, **_: int) -> Programs:
    return scale((True, True, True), "bfloat16", "float32", arch)
