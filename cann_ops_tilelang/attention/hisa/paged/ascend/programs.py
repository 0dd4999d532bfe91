"""The Ascend kernels that keep a cache, and those of the indexer that know about pages."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.hisa.ascend.candidates.rescore import rescore
from cann_ops_tilelang.attention.hisa.ascend.select_tokens import (
    SEARCHES,
    search_for,
    select_tokens,
)
from cann_ops_tilelang.attention.hisa.contract import Settings

from .candidates import choose_in_pages, estimate_pages
from .gather_means import gather_means
from .plan_requests import plan_requests
from .pool_pages import pool_pages_program
from .score_pages import score_pages
from .select_slots import select_slots
from .store import store_program


def pooler(dim: int, page_size: int, index_dtype: str, cube_cores: int) -> Programs:
    return {"pool_pages": partial(pool_pages_program, dim, page_size, index_dtype, 2 * cube_cores)}


def writer(dim: int, page_size: int, dtype: str, index_dtype: str, cube_cores: int) -> Programs:
    return {
        "store_keys": partial(store_program, dim, page_size, dtype, index_dtype, 2 * cube_cores),
        **pooler(dim, page_size, index_dtype, cube_cores),
    }


def _for_candidates(heads: int, dim: int, page_size: int, cube_cores: int) -> Programs:
    return {
        "estimate_pages": partial(estimate_pages, dim, page_size, cube_cores),
        "choose_in_pages": partial(choose_in_pages, dim, page_size, 2 * cube_cores),
        "rescore": partial(rescore, heads, dim, page_size, cube_cores),
    }


def indexer(heads: int, dim: int, settings: Settings, slots: bool, cube_cores: int) -> Programs:
    """The paged indexer also needs those of `hisa.ascend.programs.for_any_storage`."""
    vector_cores, search = 2 * cube_cores, search_for(settings)
    listed: Programs = {
        "plan_requests": partial(plan_requests, vector_cores),
        "score_pages": partial(score_pages, heads, dim, settings.block_size, cube_cores),
    }
    if settings.block_topk is not None:
        listed["gather_means"] = partial(gather_means, dim, vector_cores)
    if settings.candidate_topk is not None:
        listed |= _for_candidates(heads, dim, settings.block_size, cube_cores)
    if slots:
        listed["select_slots"] = partial(select_slots, search, vector_cores)
    else:
        listed["select_tokens"] = partial(select_tokens, search, vector_cores)
    return listed


def every(
    cube_cores: int, heads: int = 64, dim: int = 128, page_size: int = 64, **_: int
) -> Programs:
    """The writers, and those of the indexer's kernels that `hisa.ascend` does not list."""
    vector_cores = 2 * cube_cores
    return {
        **writer(dim, page_size, "bfloat16", "int64", cube_cores),
        "plan_requests": partial(plan_requests, vector_cores),
        "gather_means": partial(gather_means, dim, vector_cores),
        "score_pages": partial(score_pages, heads, dim, page_size, cube_cores),
        **_for_candidates(heads, dim, page_size, cube_cores),
        **{f"select_slots_{each}": partial(select_slots, each, vector_cores) for each in SEARCHES},
    }
