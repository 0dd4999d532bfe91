"""The indexer's CUDA kernels."""

from functools import partial

from cann_ops_tilelang._cuda import AMPERE
from cann_ops_tilelang._programs import Programs
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.plan import POOLED_TILE


def indexer(heads: int, dim: int, settings: Settings, arch: str) -> Programs:
    from cann_ops_tilelang._cuda.clear import clear_program

    from .choose_blocks import choose_program
    from .pool import pool_program
    from .route import route_program
    from .score import score_program
    from .select_tokens import select_program

    score = partial(score_program, heads, dim)
    return {
        "clear": partial(clear_program, arch),
        "pool_keys": partial(pool_program, dim, settings.block_size, arch),
        "route_blocks": partial(route_program, settings, arch, coarse=True),
        "score_blocks": partial(score, POOLED_TILE, arch, "hisa_score_blocks"),
        "choose_blocks": partial(choose_program, settings),
        "route_tokens": partial(route_program, settings, arch, coarse=False),
        "score_tokens": partial(score, settings.block_size, arch, "hisa_score_tokens"),
        "select_tokens": partial(select_program, settings),
    }


def every(arch: str, heads: int = 64, dim: int = 128, block_size: int = 128, **_: int) -> Programs:
    """Ampere has no FP8."""
    return {} if arch == AMPERE else indexer(heads, dim, Settings(block_size), arch)
