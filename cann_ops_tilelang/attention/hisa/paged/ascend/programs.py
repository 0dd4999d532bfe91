"""The Ascend kernels that keep a cache, and those of the indexer that know about pages."""

from functools import partial

from cann_ops_tilelang._programs import Programs

from .pool_pages import pool_pages_program
from .store import store_program


def pooler(dim: int, page_size: int, index_dtype: str, cube_cores: int) -> Programs:
    return {"pool_pages": partial(pool_pages_program, dim, page_size, index_dtype, 2 * cube_cores)}


def writer(dim: int, page_size: int, dtype: str, index_dtype: str, cube_cores: int) -> Programs:
    return {
        "store_keys": partial(store_program, dim, page_size, dtype, index_dtype, 2 * cube_cores),
        **pooler(dim, page_size, index_dtype, cube_cores),
    }


def every(cube_cores: int, heads: int = 64, dim: int = 128, **_: int) -> Programs:
    return writer(dim, 64, "bfloat16", "int64", cube_cores)
