"""Launches the kernel that prepares a chunk's lists, for each op that takes MLA's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._ascend.sparse.lists import as_words, padded_width
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.cache import as_pages, divider, slot_count

from .plan import CacheRows


class Lists:
    def __init__(
        self,
        kernels: Kernels,
        indices: Tensor,
        offsets: Tensor | None,
        kv: Tensor,
        rope: Tensor | None,
    ) -> None:
        self.kernels, self.indices, self.offsets, self.kv = kernels, indices, offsets, kv
        self.latent = CacheRows.of("kv", kv)
        self.rope = self.latent if rope is None else CacheRows.of("rope", rope)
        self.parts, self.width = 1 if rope is None else 2, padded_width(indices.shape[-1])
        # Whether the places in `latent` are the slots too, as in any contiguous cache.
        self.are_slots = (self.latent.step, self.latent.gap) == (1, 0)

    def places(self, queries: slice, columns: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Where each listed key lies in `latent` and in `rope`, and the lists' lengths.

        It also fills `columns`, if that is given.
        """
        steps = [(rows.step, rows.gap) for rows in (self.latent, self.rope)]
        return self._launch(queries, steps[: self.parts], columns)

    def slots(self, queries: slice) -> Tensor:
        """The keys' numbers, in the order of their places."""
        return self._launch(queries, [(1, 0)], None)[0]

    def _launch(
        self, queries: slice, steps: Sequence[tuple[int, int]], columns: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        chip, listed = chip_of(self.kv.device), as_aligned(self.indices[queries].flatten(1))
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
