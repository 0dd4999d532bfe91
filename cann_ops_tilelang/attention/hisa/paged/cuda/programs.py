"""The CUDA kernels that keep a cache, and the indexer's as they are built for one."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.programs import indexer


def pooler(dim: int, page_size: int, index_dtype: str, arch: str) -> Programs:
    from .pool_pages import pool_pages_program

    return {"pool_pages": partial(pool_pages_program, dim, page_size, index_dtype, arch)}


def writer(dim: int, page_size: int, dtype: str, index_dtype: str, arch: str) -> Programs:
    from .store import store_program

    return {
        "store_keys": partial(store_program, dim, page_size, dtype, index_dtype, arch),
        **pooler(dim, page_size, index_dtype, arch),
    }


def every(arch: str, heads: int = 64, dim: int = 128, **_: int) -> Programs:
    """Of the indexer's kernels, those that read pages, and the one that only pages have."""
    listed = indexer(heads, dim, Settings(64, None, candidate_topk=8192), dim, True, arch)
    listed |= indexer(heads, dim, Settings(64, 128), dim, True, arch)
    readers = "plan_and_score", "score_tokens", "route", "score_lists", "pick_step"
    return writer(dim, 64, "bfloat16", "int64", arch) | {
        name: trace for name, trace in listed.items() if name in readers
    }
