"""The indexer's CUDA kernels, for keys in one buffer or in pages."""

from functools import partial

from cann_ops_tilelang._cuda import HOPPER, has_large_sms
from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import has_decode_kernels
from cann_ops_tilelang.attention.hisa.cuda.shapes import STEP_HEADS, TILE


def indexer(
    heads: int, dim: int, settings: Settings, cached_dim: int | None, slots: bool, arch: str
) -> Programs:
    """`cached_dim` is the width of the keys in pages, or None if there are no pages."""
    from .candidates.decode import pick_step_program
    from .candidates.filter import filter_program
    from .candidates.rescore import rescore_program
    from .candidates.stored_rows import stored_rows_program
    from .candidates.sum_queries import sum_queries_program
    from .keys import Storage
    from .long_rows import long_rows_program
    from .plan_rows import plan_program
    from .score.decode import plan_and_score_program
    from .score.lists import lists_program
    from .score.pool import pool_program
    from .score.route import route_program
    from .score.row_groups import row_groups_program
    from .score.stripes import stripes_program
    from .select.blocks import choose_program
    from .select.streaming_blocks import stream_blocks_program
    from .select.streaming_tokens import stream_tokens_program
    from .select.tokens import select_program

    size, paged = settings.block_size, cached_dim is not None
    keys = Storage(dim) if cached_dim is None else Storage(cached_dim, size)
    means = keys._replace(page_size=1) if paged else keys
    # Rows that are short enough to be exact share the exact mode's kernels.
    plain = settings._replace(candidate_topk=None)
    query_major = partial(row_groups_program, heads, dim)
    stream_tokens = partial(stream_tokens_program, plain, slots, arch)
    common: Programs = {
        "plan_rows": partial(plan_program, settings, STEP_HEADS // heads, paged, arch),
        "score_tokens": partial(query_major, keys, plain, arch, "hisa_score_tokens"),
        "stream_few_rows": partial(stream_tokens, few_rows=True),
    }
    decodes = (
        has_decode_kernels(settings.candidates, arch)
        if settings.candidates
        else has_large_sms(arch)
    )
    if paged and decodes:
        first = keys if settings.block_topk is None else means
        common["plan_and_score"] = partial(
            plan_and_score_program, heads, dim, first, settings, arch
        )
    if settings.block_topk is None:
        common["stream_tokens"] = partial(stream_tokens, few_rows=False)
        if settings.candidate_topk is None:
            long_rows = partial(long_rows_program, heads, dim, keys, settings, slots, arch)
            return {**common, "long_rows": long_rows}
        if paged and decodes:
            common["pick_step"] = partial(pick_step_program, settings, slots, arch)
        return {
            **common,
            "sum_queries": partial(sum_queries_program, heads, dim, settings, arch),
            "filter_keys": partial(filter_program, dim, keys, settings, arch),
            "stored_rows": partial(stored_rows_program, dim, keys, settings, arch),
            "rescore": partial(rescore_program, heads, dim, keys, settings, slots, arch),
        }
    if not paged:
        common["pool_keys"] = partial(pool_program, dim, size, arch)
        if arch == HOPPER:
            common["score_stripes"] = partial(stripes_program, heads, dim, settings, arch)
    return {
        **common,
        "score_blocks": partial(query_major, means, settings, arch, "hisa_score_blocks"),
        "stream_blocks": partial(stream_blocks_program, settings, arch),
        "choose_blocks": partial(choose_program, settings),
        "route": partial(route_program, settings, paged, arch),
        "score_lists": partial(lists_program, heads, dim, keys, size, arch),
        "select_tokens": partial(select_program, settings, slots),
    }


def every(arch: str, heads: int = 64, dim: int = 128, block_size: int = 128, **_: int) -> Programs:
    """HISA's kernels, and those that only the other two modes have."""
    modes = Settings(TILE, None, candidate_topk=8192), Settings(TILE, None), Settings(block_size)
    candidates, exact, blocks = (indexer(heads, dim, mode, None, False, arch) for mode in modes)
    del exact["stream_tokens"], candidates["stream_tokens"]  # `stream_few_rows` is its program too
    return candidates | exact | blocks
