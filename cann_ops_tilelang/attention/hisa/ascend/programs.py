"""The indexer's Ascend kernels."""

import itertools
from functools import partial

from cann_ops_tilelang._programs import Programs

from .choose_blocks import choose_blocks
from .plan import plan_rows
from .pool import pool_keys
from .score import score_blocks, score_tokens
from .select_tokens import VARIANTS, select_tokens


def indexer(
    heads: int,
    dim: int,
    block_size: int,
    variant: str,
    window_words: tuple[int, int],
    cube_cores: int,
) -> Programs:
    vector_cores = 2 * cube_cores
    return {
        "pool_keys": partial(pool_keys, dim, block_size, vector_cores),
        "plan_rows": partial(plan_rows, *window_words, block_size, vector_cores),
        "score_blocks": partial(score_blocks, heads, dim, cube_cores),
        "choose_blocks": partial(choose_blocks, vector_cores),
        "score_tokens": partial(score_tokens, heads, dim, block_size, cube_cores),
        "select_tokens": partial(select_tokens, block_size, variant, vector_cores),
    }


def every(
    cube_cores: int, heads: int = 64, dim: int = 128, block_size: int = 128, **_: int
) -> Programs:
    """For either dtype of each window, and for any `block_topk` and `topk_tokens`."""
    found: Programs = {}
    for variant, start, end in itertools.product(VARIANTS, (1, 2), (1, 2)):
        listed = indexer(heads, dim, block_size, variant, (start, end), cube_cores)
        listed[f"plan_rows_int{32 * start}_int{32 * end}"] = listed.pop("plan_rows")
        listed[f"select_tokens_{variant}"] = listed.pop("select_tokens")
        found |= listed
    return found
