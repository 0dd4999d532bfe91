"""Launches the kernel that prepares a chunk's lists, for each op that takes MLA's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._ascend.sparse.lists import as_words, padded_width
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.cache import as_pages, divider, slot_count
from cann_ops_tilelang.attention.mla.two_lists import WalkedList

from .plan import CacheRows

_NAMES = "kv", "extra_kv"


class Lists:
    def __init__(
        self,
        kernels: Kernels,
        indices: Tensor,
        offsets: Tensor | None,
        kv: Tensor,
        rope: Tensor | None,
        name: str = "kv",
    ) -> None:
        self.kernels, self.indices, self.offsets, self.kv = kernels, indices, offsets, kv
        self.latent = CacheRows.of(name, kv)
        self.rope = self.latent if rope is None else CacheRows.of("rope", rope)
        self.parts, self.width = 1 if rope is None else 2, padded_width(indices.shape[-1])

    def places(self, queries: slice, columns: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Where each listed key lies in `latent` and in `rope`, and the lists' lengths.

        It also fills `columns`, if that is given.
        """
        steps = [(rows.step, rows.gap) for rows in (self.latent, self.rope)]
        return self._launch(queries, steps[: self.parts], columns)

    def slots(self, queries: slice, places: Tensor) -> Tensor:
        """The keys' numbers, in the order of their places."""
        are_places = (self.latent.step, self.latent.gap) == (1, 0)  # as in any contiguous cache
        return places if are_places else self._launch(queries, [(1, 0)], None)[0]

    def _launch(
        self, queries: slice, steps: Sequence[tuple[int, int]], columns: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        chip, listed = chip_of(self.kv.device), as_aligned(self.indices[queries].flatten(1))
        listed = listed.view(-1).view(listed.shape)  # a single row may have had any stride
        places = chip.empty((len(listed), len(steps), self.width), torch.uint32)
        lengths = chip.empty((len(listed),), torch.int32)
        words, words_per_offset = as_words(self.offsets, queries, listed)
        page_factor, page_shift = divider(as_pages(self.kv).shape[1])
        (step, gap), (rope_step, rope_gap) = steps[0], steps[-1]
        self.kernels.lists(
            places=places,
            lengths=lengths,
            columns=places[:, 0] if columns is None else columns,
            has_columns=int(columns is not None),
            indices=listed,
            offsets=words,
            words_per_offset=words_per_offset,
            slot_count=slot_count(self.kv),
            page_factor=page_factor,
            page_shift=page_shift,
            step=step,
            gap=gap,
            rope_step=rope_step,
            rope_gap=rope_gap,
        )
        return places, lengths


class BothLists:
    """A call's lists. If only one is walked, it stands in for the second too, with lengths of 0."""

    def __init__(
        self, kernels: Kernels, walked: Sequence[WalkedList], rope: Tensor | None, has_extra: bool
    ) -> None:
        self.walked = [
            Lists(kernels, each.indices, each.offsets, each.kv, rope, _NAMES[each.number])
            for each in walked
        ]
        self.first, self.second, self.has_extra = self.walked[0], self.walked[-1], has_extra

    def words(self, more_parts: int = 0) -> int:
        """Of the workspace for a query."""
        return sum((each.parts + more_parts) * each.width for each in self.walked)

    def places(self, queries: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The places and the lengths of the first list, and then those of the second."""
        places, lengths = self.first.places(queries)
        if self.second is not self.first:
            return places, lengths, *self.second.places(queries)
        return places, lengths, places, torch.zeros_like(lengths) if self.has_extra else lengths

    def slots(self, queries: slice, places: Tensor, extra_places: Tensor) -> tuple[Tensor, Tensor]:
        slots = self.first.slots(queries, places)
        return slots, slots if self.second is self.first else self.second.slots(
            queries, extra_places
        )
