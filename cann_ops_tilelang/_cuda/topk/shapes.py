"""The sizes of the streaming top-k that a launcher must know too. This file needs no TileLang."""

from typing import NamedTuple

from cann_ops_tilelang._cuda import has_large_sms

# The scores that a warp takes at a time: a pack of 32 for each lane.
WARP_COLUMNS = 32 * 32
# The radix select may load, and ignore, this many scores past the end of a row.
SPARE_COLUMNS = 768

# A row of up to this length is not split: one CTA filters it in the time that combining would take.
MAX_UNSPLIT_COLUMNS = 32_768
# The words before the scores in a split's list. They hold its length.
SPLIT_HEADER = 32


class ShortlistShape(NamedTuple):
    threads: int  # of the CTA
    capacity: int  # entries in the shortlist

    @classmethod
    def of(cls, topk: int, whole_sm: bool, arch: str) -> "ShortlistShape":
        """Two small CTAs fit an SM, so that one reads scores while the other selects.

        A call with few rows asks for a CTA that takes a `whole_sm`. Its CTAs start while the kernel
        before is still running, and small ones would crowd onto the first SMs that it leaves.
        """
        # Over twice `topk` scores pass the threshold, and they would not fit in 8,192 entries.
        overflows = topk > 3072
        if has_large_sms(arch):
            return cls(512, 16_384) if whole_sm or overflows else cls(256, 8192)
        return cls(128, 9216) if overflows else cls(256, 8192)


def split_list_words(topk: int, arch: str) -> int:
    """The size of one split's list in global memory: a header, its scores and their columns."""
    return SPLIT_HEADER + 2 * ShortlistShape.of(topk, True, arch).capacity
