"""The indexer's Ascend kernels."""

import itertools
from functools import partial

from cann_ops_tilelang._ascend.topk.streaming import CAPACITY
from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.hisa.contract import MAX_KEPT_KEYS, Settings

from .candidates.choose import choose_candidates
from .candidates.estimate import estimate_keys
from .candidates.rescore import rescore
from .candidates.sum_queries import sum_queries
from .choose_blocks import choose_blocks
from .plan_rows import plan_rows
from .pool import pool_keys
from .score import score_blocks, score_tokens
from .select_splits import select_splits
from .select_tokens import SEARCHES, search_for, select_tokens


def for_any_storage(heads: int, dim: int, settings: Settings, cube_cores: int) -> Programs:
    """The kernels that `Stages` launches itself, whether the keys lie in a buffer or in pages."""
    vector_cores = 2 * cube_cores
    listed: Programs = {}
    if settings.block_topk is not None:
        listed["score_blocks"] = partial(score_blocks, heads, dim, cube_cores)
        listed["choose_blocks"] = partial(choose_blocks, vector_cores)
    if settings.candidate_topk is not None:
        listed["sum_queries"] = partial(sum_queries, heads, dim, vector_cores)
    if settings.max_kept_keys > CAPACITY:
        listed["select_splits"] = partial(select_splits, vector_cores)
    return listed


def indexer(
    heads: int, dim: int, settings: Settings, window_words: tuple[int, int], cube_cores: int
) -> Programs:
    """For keys in one buffer. `window_words` are the int32 words in a window's start and end."""
    vector_cores, listed = 2 * cube_cores, for_any_storage(heads, dim, settings, cube_cores)
    listed["plan_rows"] = partial(plan_rows, *window_words, vector_cores)
    listed["score_tokens"] = partial(score_tokens, heads, dim, settings.block_size, cube_cores)
    listed["select_tokens"] = partial(select_tokens, search_for(settings), vector_cores)
    if settings.block_topk is not None:
        listed["pool_keys"] = partial(pool_keys, dim, settings.block_size, vector_cores)
    if settings.candidate_topk is not None:
        listed["estimate_keys"] = partial(estimate_keys, dim, cube_cores)
        listed["choose_candidates"] = partial(choose_candidates, dim, vector_cores)
        listed["rescore"] = partial(rescore, heads, dim, 1, cube_cores)
    return listed


def every(
    cube_cores: int, heads: int = 64, dim: int = 128, block_size: int = 128, **_: int
) -> Programs:
    """For either dtype of each window, and for any settings but the block's size."""
    vector_cores, widest = 2 * cube_cores, Settings(block_size, MAX_KEPT_KEYS // block_size)
    found = indexer(heads, dim, widest, (1, 1), cube_cores)
    found |= indexer(heads, dim, Settings(block_size, None, 1, 1), (1, 1), cube_cores)
    del found["plan_rows"], found["select_tokens"]
    for start, end in itertools.product((1, 2), (1, 2)):
        found[f"plan_rows_int{32 * start}_int{32 * end}"] = partial(
            plan_rows, start, end, vector_cores
        )
    for search in SEARCHES:
        found[f"select_tokens_{search}"] = partial(select_tokens, search, vector_cores)
    return found
