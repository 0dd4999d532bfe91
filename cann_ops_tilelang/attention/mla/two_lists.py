"""Which of a call's two lists the kernels walk, and where the sums of their keys' gradient lie."""

from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang.attention.mla.cache import slot_count


class WalkedList(NamedTuple):
    number: int  # 0 for that of `kv`, and 1 for that of `extra_kv`
    kv: Tensor
    indices: Tensor
    offsets: Tensor | None
    slots: slice  # if a second cache's are numbered after the first's


def lists_to_walk(
    kv: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
) -> list[WalkedList]:
    """Those that have both entries and keys."""
    walked: list[WalkedList] = []
    given = (kv, indices, offsets), (extra_kv, extra_indices, None)
    for number, (cache, entries, own_offsets) in enumerate(given):
        if cache is not None and entries is not None and cache.numel() and entries.numel():
            first = walked[-1].slots.stop if walked else 0
            slots = slice(first, first + slot_count(cache))
            walked.append(WalkedList(number, cache, entries, own_offsets, slots))
    return walked


def gradients_to_fill(walked: list[WalkedList], *of_caches: Tensor) -> list[tuple[Tensor, slice]]:
    """Those of the walked caches, each with its rows of the sums. Any other is zeroed here."""
    for number in set(range(len(of_caches))) - {each.number for each in walked}:
        of_caches[number].zero_()
    return [(of_caches[each.number], each.slots) for each in walked]
