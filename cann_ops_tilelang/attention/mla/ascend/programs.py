"""Sparse MLA's Ascend kernels."""

from functools import partial

from cann_ops_tilelang._ascend.sparse.lists import lists_program
from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.mla.contract import MAX_INDICES
from cann_ops_tilelang.attention.mla.formats import BF16, FP8_DS_MLA, KEY_DIM, CacheFormat

from .attend import attend_program
from .combine import combine_program
from .factors import factors_program
from .gradients import gradients_program
from .store import store_program


def writer(cache_format: CacheFormat, index_dtype: str, cube_cores: int) -> Programs:
    return {"store": partial(store_program, cache_format, index_dtype, 2 * cube_cores)}


def forward(
    group: int, dim: int, cache_format: CacheFormat, has_extra: bool, cube_cores: int
) -> Programs:
    return {
        "lists": partial(lists_program, MAX_INDICES, 2 * cube_cores),
        "attend": partial(attend_program, group, dim, cache_format, has_extra, cube_cores),
        "combine": partial(combine_program, 2 * cube_cores),
    }


def backward(dim: int, has_extra: bool, cube_cores: int) -> Programs:
    return {
        "lists": partial(lists_program, MAX_INDICES, 2 * cube_cores),
        "factors": partial(factors_program, 2 * cube_cores),
        "gradients": partial(gradients_program, dim, has_extra, cube_cores),
    }


def every(cube_cores: int, **_: int) -> Programs:
    listed = writer(BF16, "int64", cube_cores) | forward(64, KEY_DIM, BF16, False, cube_cores)
    listed |= backward(KEY_DIM, False, cube_cores)
    listed["attend_fp8_few_heads"] = forward(16, KEY_DIM, FP8_DS_MLA, True, cube_cores)["attend"]
    listed["gradients_two_lists"] = backward(KEY_DIM, True, cube_cores)["gradients"]
    listed["store_fp8"] = writer(FP8_DS_MLA, "int64", cube_cores)["store"]
    return listed
