"""Split-KV: with few queries, the tiles of each list are dealt out to several SMs or AI cores.

Each *split* gives a partial result, and a second kernel *combines* those of a list.
"""

from cann_ops_tilelang._sizes import ceil_div

# CUDA's combine kernel gives each split one lane of a warp.
MAX_SPLITS = 32

# Starting and finishing one split of a list takes as long as this many tiles.
_WORK_ITEM_COST = 2
# Lists are split only as far as all the splits fit in this many waves over the cores.
_MAX_WAVES = 4


def best_splits(lists: int, tiles: int, cores: int) -> int:
    """The number of splits with the least estimated time, for lists of `tiles` tiles each."""

    def time(splits: int) -> int:
        waves, combine_cost = ceil_div(lists * splits, cores), splits > 1
        return waves * (ceil_div(tiles, splits) + _WORK_ITEM_COST + combine_cost)

    most = max(min(tiles, MAX_SPLITS, _MAX_WAVES * cores // lists), 1)
    return min(range(1, most + 1), key=time)
