"""The sizes of a CTA, and how many of them share a query."""

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.mla.splitting import MAX_SPLITS

WARPS = 2
THREADS = 32 * WARPS
KEYS = 16  # in a tile
STAGES = 2
# The N of an MMA. A CTA has one or two such *halves* of 16 heads.
HALF_HEADS = 8

# The CTAs that share an SM overlap. A tile of each takes this long, and 1 more for each CTA.
_WAVE_COST = 3
# Beginning and ending a CTA take as long as this many tiles, with a whole list and with a split.
_CTA_COST, _SPLIT_COST = 3, 6
# Lists are split only as far as all the splits fit in this many waves, which bounds the workspace.
_MAX_WAVES = 4


def ctas_per_sm(rows: int) -> int:
    """As many as the registers allow. The queries and the output take 100 for each half."""
    return 6 if rows == HALF_HEADS else 4


def best_splits(queries: int, tiles: int, rows: int, sms: int) -> int:
    """The number of splits with the least estimated time. The model is fitted on an H200."""
    resident = ctas_per_sm(rows)

    def time(splits: int) -> int:
        ctas = ceil_div(queries * splits, sms)  # of the busiest SM
        tile_time = _WAVE_COST * ceil_div(ctas, resident) + ctas
        return tile_time * (ceil_div(tiles, splits) + (_SPLIT_COST if splits > 1 else _CTA_COST))

    most = max(min(tiles, MAX_SPLITS, _MAX_WAVES * resident * sms // queries), 1)
    return min(range(1, most + 1), key=time)
