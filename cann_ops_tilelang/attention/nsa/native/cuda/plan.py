"""How the backward pass divides its work among the branches, and among CTAs."""

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, Settings
from cann_ops_tilelang.attention.nsa.cuda.shapes import TILE
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import NEAR_TILES, Limits, Shape

# The row constants have a plane for each branch. A fourth is for the keys that the selected and the
# sliding branch both see.
BOTH = BRANCHES

# The tokens of a split whose queries stay in L2, and the most splits.
_SPLIT_TOKENS, _MAX_SPLITS = 1024, 16


def near_reach(settings: Settings) -> int:
    """A picked tile is *near* if it begins at most this many tokens before the token that picks it.

    It then lies within the window, so the sliding branch's kernels visit it anyway, and serve both
    branches at once. Blocks of 32 fill only half of such a tile, and are never near.
    """
    return min(settings.window_size, NEAR_TILES * TILE) if settings.block_size >= TILE else -1


def band_splits(shape: Shape, entries: int, sms: int, limits: Limits) -> int:
    """Into how many splits to cut a sequence's queries, for the gradients of the compressed keys.

    There are enough to fill the GPU, and to keep the queries that CTAs read at one time within L2.
    """
    to_fill = ceil_div(8 * sms, shape.heads.kv * (entries // TILE + shape.sequences))
    for_l2 = shape.tokens // shape.sequences // _SPLIT_TOKENS
    capacity = limits.workspace_bytes // (4 * entries * shape.heads.kv * shape.heads.dim)
    return max(min(max(to_fill, for_l2), capacity, _MAX_SPLITS), 1)
