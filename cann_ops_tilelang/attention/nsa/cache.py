"""The keys, values and compressed entries of sequences that grow."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cann_ops_tilelang._arguments import (
    require_device,
    require_dtype,
    require_integers,
    require_range,
    require_shape,
    require_types,
)
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.nsa.contract import MAX_SEQUENCES, MAX_TOKENS, Settings


class Chunk(NamedTuple):
    """The tokens of one call. Each field but the first has an entry for each of them."""

    cu_seqlens: Tensor
    sequence: Tensor
    position: Tensor
    inside: Tensor


class Windows(NamedTuple):
    """The tokens that some compressed entries stand for."""

    keys: Tensor  # before RoPE
    key_starts: Tensor  # -1 for no entry
    values: Tensor
    value_starts: Tensor
    positions: Tensor


class NSACache:
    """What `NativeSparseAttention` keeps between calls. Its `new_cache` makes one.

    Each sequence has `max_length` rows of its own, and nothing ever moves. So a step writes only
    what is new, and its shapes never change.

    Attributes:
        lengths: ``[sequences]`` int32 tokens so far, to be read and not written. It is above
            `max_length` for a sequence that did not fit, whose outputs are NaN until it is reset.
    """

    # Tensors made in inference mode could never be written outside it.
    @torch.inference_mode(False)
    def __init__(self, sequences: int, max_length: int, settings: Settings, row: Tensor) -> None:
        """`row` has the shape, dtype and device of one token's keys."""
        sequences, max_length = require_integers(sequences=sequences, max_length=max_length)
        size, stride = self._kernel = settings.kernel_size, settings.kernel_stride
        require_range("sequences", sequences, 1, min(MAX_TOKENS // stride - 1, MAX_SEQUENCES))
        longest = (MAX_TOKENS // stride - 1) // sequences * stride
        why = f" (sequences={sequences} share the cache's {MAX_TOKENS - stride} tokens)"
        require_range("max_length", max_length, 1, longest, why)
        self.max_length = max_length
        self._capacity = ceil_div(max_length, stride) * stride
        # Tokens and entries that belong nowhere are written to the last row.
        rows = sequences * self._capacity + stride
        self._k, self._v = row.new_empty(rows, *row.shape), row.new_empty(rows, *row.shape)
        self._k_compressed = row.new_empty(rows // stride, *row.shape)
        self._v_compressed = row.new_empty(rows // stride, *row.shape)
        # Compression comes before RoPE, so it needs each sequence's last keys as they were.
        self._recent_keys = row.new_zeros(sequences, size, *row.shape)
        self._starts = _count(sequences + 1, row) * self._capacity
        self.lengths = row.new_zeros(sequences, dtype=torch.int32)

    def reset(self, sequences: Sequence[int] | np.ndarray | Tensor | None = None) -> None:
        """Empty some sequences, so that new ones can take their places.

        Args:
            sequences: Their indices, or a ``[sequences]`` bool mask on the cache's device, which
                can be captured in a graph. The default is all.
        """
        if isinstance(sequences, np.ndarray):
            sequences = sequences.tolist()
        require_types((Sequence, Tensor, type(None)), sequences=sequences)
        if sequences is None:
            self.lengths.zero_()
        elif isinstance(sequences, Tensor):
            require_dtype("sequences", sequences, torch.bool)
            require_shape("sequences", sequences, "[cache's sequences]", len(self.lengths))
            require_device("the cache", self.lengths, sequences=sequences)
            self.lengths.masked_fill_(sequences, 0)
        else:
            name = "each of sequences"
            indices = [require_integers(**{name: index})[0] for index in sequences]
            for index in indices:
                require_range(name, index, 0, len(self.lengths) - 1)
            for index in indices:
                self.lengths[index].zero_()

    def _check(self, cu_seqlens: Tensor, v: Tensor, kernel: tuple[int, int]) -> None:
        require_shape("cu_seqlens", cu_seqlens, "[cache's sequences + 1]", len(self._starts))
        require_device("x", v, cache=self._v)
        require_dtype("cache", self._v, v.dtype)
        made_for, needed = (*self._v.shape[1:], *self._kernel), (*v.shape[1:], *kernel)
        if made_for != needed:
            raise ValueError(
                "cache must have this layer's (num_kv_heads, head_dim, kernel_size, kernel_stride)"
                f" = {needed}, got {made_for}"
            )

    def _place(self, cu_seqlens: Tensor, tokens: int) -> Chunk:
        cu_seqlens = cu_seqlens.clamp(0, tokens).cummax(0).values
        sequence, place, inside = _owners(cu_seqlens, _count(tokens, cu_seqlens))
        return Chunk(cu_seqlens, sequence, self.lengths[sequence] + place, inside)

    def _append(
        self,
        chunk: Chunk,
        unrotated_k: Tensor,
        k: Tensor,
        v: Tensor,
        compress: Callable[[Windows], tuple[Tensor, Tensor]],
    ) -> None:
        size, stride = self._kernel
        fits = chunk.inside & (chunk.position < self.max_length)
        rows = torch.where(fits, self._starts[chunk.sequence] + chunk.position, -1)
        self._k[rows], self._v[rows] = k, v
        lengths = (self.lengths + chunk.cu_seqlens.diff()).clamp(max=self.max_length + 1)

        # A sequence completes at most one entry for each stride of its new tokens, begun or whole.
        slots = chunk.cu_seqlens // stride + _count(len(self._starts), k)
        sequence, slot, inside = _owners(slots, _count(k.shape[0] // stride + len(lengths), k))
        known = ((self.lengths - size) // stride + 1).clamp(min=0)
        position = (known[sequence] + slot) * stride
        complete = inside & (position + size <= lengths.clamp(max=self.max_length)[sequence])
        history, chunk_starts = self._join_recent_keys(chunk, unrotated_k)
        key_starts = torch.where(complete, (chunk_starts - self.lengths)[sequence] + position, -1)
        value_starts = torch.where(complete, self._starts[sequence] + position, -1)
        entries = compress(Windows(history, key_starts, self._v, value_starts, position))
        rows = value_starts // stride
        self._k_compressed[rows], self._v_compressed[rows] = entries
        self.lengths.copy_(lengths)

    def _join_recent_keys(self, chunk: Chunk, k: Tensor) -> tuple[Tensor, Tensor]:
        """Each sequence's recent keys followed by its new ones, and where the new ones start."""
        sequences, size = self._recent_keys.shape[:2]
        history = k.new_empty(k.shape[0] + sequences * size + 1, *k.shape[1:])
        gaps, recent = (_count(sequences, k) + 1) * size, _count(size, k) - size
        starts, ends = chunk.cu_seqlens[:-1] + gaps, chunk.cu_seqlens[1:] + gaps
        history[starts[:, None] + recent] = self._recent_keys
        history[torch.where(chunk.inside, _count(k.shape[0], k) + gaps[chunk.sequence], -1)] = k
        self._recent_keys.copy_(history[ends[:, None] + recent])
        return history, starts

    def _contents(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self._k, self._v, self._k_compressed, self._v_compressed

    def _bounds(self) -> tuple[Tensor, Tensor]:
        return self._starts, self._starts[:-1] + self.lengths.clamp(max=self.max_length)


def _owners(offsets: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each index: its range, its place in it, and whether it lies in one or only near it."""
    owner = (torch.searchsorted(offsets, index, right=True) - 1).clamp(0, offsets.shape[0] - 2)
    place = index - offsets[owner]
    return owner, place, (place >= 0) & (index < offsets[owner + 1])


def _count(length: int, like: Tensor) -> Tensor:
    return torch.arange(length, dtype=torch.int32, device=like.device)
