"""The CUDA kernel of `attention_mass`."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.mla.formats import KEY_DIM
from cann_ops_tilelang.attention.mla.mass.cuda.plan import Shape, shape_for


def mass(shape: Shape, dim: int, arch: str) -> Programs:
    from .mass import mass_program

    return {"mass": partial(mass_program, shape, dim, arch)}


def every(arch: str, **_: int) -> Programs:
    return mass(shape_for(128, arch), KEY_DIM, arch)
