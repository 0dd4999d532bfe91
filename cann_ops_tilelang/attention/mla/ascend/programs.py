"""Sparse MLA's Ascend kernels."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.mla.cache import KEY_DIM

from .attend import attend_program
from .lists import lists_program
from .merge import merge_program
from .store import store_program


def writer(quantized: bool, index_dtype: str, cube_cores: int) -> Programs:
    return {"store": partial(store_program, quantized, index_dtype, 2 * cube_cores)}


def forward(group: int, dim: int, quantized: bool, cube_cores: int) -> Programs:
    return {
        "lists": partial(lists_program, 2 * cube_cores),
        "attend": partial(attend_program, group, dim, quantized, cube_cores),
        "merge": partial(merge_program, 2 * cube_cores),
    }


def every(cube_cores: int, **_: int) -> Programs:
    listed = writer(False, "int64", cube_cores) | forward(64, KEY_DIM, False, cube_cores)
    listed["attend_fp8_few_heads"] = forward(16, KEY_DIM, True, cube_cores)["attend"]
    listed["store_fp8"] = writer(True, "int64", cube_cores)["store"]
    return listed
