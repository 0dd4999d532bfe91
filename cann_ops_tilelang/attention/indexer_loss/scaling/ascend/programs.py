"""The Ascend kernel of the losses' backward pass."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs

from .scale import scale_program


def scale(from_dtype: str, to_dtype: str, cube_cores: int) -> Programs:
    return {"scale": partial(scale_program, from_dtype, to_dtype, 2 * cube_cores)}


def every(cube_cores: int, **_: int) -> Programs:
    return scale("bfloat16", "bfloat16", cube_cores)
