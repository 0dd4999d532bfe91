"""The Ascend kernels of `attention_mass`."""

from functools import partial

from cann_ops_tilelang._ascend.sparse.lists import lists_program
from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.mla.contract import MAX_HEADS, MAX_INDICES
from cann_ops_tilelang.attention.mla.formats import KEY_DIM

from .mass import mass_program
from .spread import spread_program


def mass(group: int, dim: int, cube_cores: int) -> Programs:
    return {
        "lists": partial(lists_program, MAX_INDICES, 2 * cube_cores),
        "mass": partial(mass_program, group, dim, cube_cores),
        "spread": partial(spread_program, 2 * cube_cores),
    }


def every(cube_cores: int, **_: int) -> Programs:
    listed = mass(MAX_HEADS, KEY_DIM, cube_cores)
    del listed["lists"]  # sparse MLA has listed it
    return listed
