"""The sizes that both the plan and these kernels need. This file needs no TileLang."""

import math
from typing import NamedTuple

from cann_ops_tilelang._cuda import has_large_sms
from cann_ops_tilelang._cuda.topk.shapes import SPLIT_HEADER
from cann_ops_tilelang._sizes import ceil_div

# As in a Roaring bitmap, a shortlist holds the low 16 bits of each position, and the high ones are
# its *container*. So those of a whole chunk fit the workspace.
CONTAINER_BITS = 16
# What `rescore` works out for each entry of a shortlist.
ESTIMATE, SCORE = FIELDS = range(2)
# The lanes of the filter that share a row.
ROW_LANES = 8
# The threads of a CTA of `rescore`. While one CTA of an SM selects, the other gathers keys.
RESCORE_THREADS = 256
# The most rows in a row group of `stored_rows`, and as many as cost it one step of a scorer.
GROUP_ROWS, STEP_ROWS = 32, 8

# A row is sampled so that at least this many samples are expected among its candidates.
_MIN_HITS = 512
# The threshold lies this many standard deviations below the candidates' expected edge. For
# independent estimates it is then too high in about one row of three million.
_MARGIN = 5
# A whole number of the spans in which `radix_select.load` reads one to three packs.
_CAPACITY_STEP = 1536


class Sampling(NamedTuple):
    """Of every `2 ** shift`-th key, the best `rank` pass the threshold, and up to `slack` more."""

    shift: int
    rank: int
    slack: int

    @classmethod
    def sparse(cls, candidates: int) -> "Sampling":
        shift = max(candidates // _MIN_HITS, 1).bit_length() - 1
        if shift == 0:
            return cls.full(candidates)
        hits = candidates >> shift
        return cls(shift, hits + round(_MARGIN * math.sqrt(hits * (1 - 0.5**shift))), hits // 16)

    @classmethod
    def full(cls, candidates: int) -> "Sampling":
        """Its threshold is never wrong."""
        return cls(0, candidates, list_capacity(candidates) - candidates)


def list_capacity(candidates: int) -> int:
    """About 1.22 C keys pass a sampled threshold, give or take 0.05 C."""
    entries = candidates + max(candidates // 2, 1024)
    return _CAPACITY_STEP * ceil_div(entries, _CAPACITY_STEP)


def cta_threads(arch: str) -> int:
    """Of the kernels that take a whole SM."""
    return 512 if has_large_sms(arch) else 256


def has_decode_kernels(candidates: int, arch: str) -> bool:
    """`decode` holds a shortlist, with its scores and estimates, in shared memory."""
    return has_large_sms(arch) and list_capacity(candidates) <= 12_288


def step_list_words(candidates: int) -> int:
    """The size of one split's list in `decode`: a header, the fields and the columns."""
    return SPLIT_HEADER + (len(FIELDS) + 1) * list_capacity(candidates)


def stored_tiles(capacity: int, candidates: int) -> int:
    """The size of so many tiles of estimates with their samples. See `storage`."""
    return capacity + ceil_div(capacity, 2 ** Sampling.sparse(candidates).shift)
