"""The keys, values and compressed entries of sequences that grow."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.arguments import (
    require_device,
    require_dtype,
    require_integers,
    require_range,
    require_shape,
    require_types,
)
from cann_ops_tilelang.attention.nsa.contract import MAX_SEQUENCES, MAX_TOKENS, Settings
from cann_ops_tilelang.attention.nsa.decode.contract import Contents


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
        require_range("sequences", sequences, 1, min(MAX_TOKENS // stride, MAX_SEQUENCES))
        longest = MAX_TOKENS // stride // sequences * stride
        why = f" (sequences={sequences} share the cache's {MAX_TOKENS} tokens)"
        require_range("max_length", max_length, 1, longest, why)
        self.max_length = max_length
        self.lengths = row.new_zeros(sequences, dtype=torch.int32)
        entries = ceil_div(max_length, stride)
        counts = entries * stride, entries * stride, entries, entries, size
        self._rows = [row.new_empty(sequences, count, *row.shape) for count in counts]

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

    def _contents(self, cu_seqlens: Tensor, v: Tensor, kernel: tuple[int, int]) -> Contents:
        """The cache's tensors, once it is checked that they suit a call."""
        keys, values, k_compressed, v_compressed, recent_keys = self._rows
        require_shape("cu_seqlens", cu_seqlens, "[cache's sequences + 1]", keys.shape[0] + 1)
        require_device("x", v, cache=keys)
        require_dtype("cache", keys, v.dtype)
        made_for, needed = (*keys.shape[2:], *self._kernel), (*v.shape[1:], *kernel)
        if made_for != needed:
            raise ValueError(
                "cache must have this layer's (num_kv_heads, head_dim, kernel_size, kernel_stride)"
                f" = {needed}, got {made_for}"
            )
        return Contents(keys, values, k_compressed, v_compressed, recent_keys, self.lengths)
