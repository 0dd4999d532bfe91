"""With few queries, the tiles of each list are dealt out to several SMs or AI cores."""

from cann_ops_tilelang._sizes import ceil_div

# CUDA's merge has a lane for each.
MAX_SPLITS = 32

# What starting and finishing one split of a list costs, in tiles.
_ITEM_COST = 2
# Lists are split only while that takes no more than this many turns on the cores.
_MOST_TURNS = 4


def best_splits(lists: int, tiles: int, cores: int) -> int:
    def time(splits: int) -> int:
        merging = splits > 1
        return ceil_div(lists * splits, cores) * (ceil_div(tiles, splits) + _ITEM_COST + merging)

    most = max(min(tiles, MAX_SPLITS, _MOST_TURNS * cores // lists), 1)
    return min(range(1, most + 1), key=time)
