"""Whole-number arithmetic on sizes, which may be symbolic."""

from collections.abc import Iterator


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def even_share(total: int, most: int) -> int:
    """The largest share, when `total` is cut evenly into the fewest that stay within `most`."""
    return ceil_div(total, ceil_div(total, most))


def chunks(total: int, step: int) -> Iterator[tuple[int, int]]:
    """The first index and the count of each."""
    for first in range(0, total, step):
        yield first, min(step, total - first)
