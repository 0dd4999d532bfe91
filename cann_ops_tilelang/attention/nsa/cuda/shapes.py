"""The sizes and arguments on which NSA's launchers and kernels agree. It imports no TileLang."""

from typing import Any, NamedTuple, Self

from cann_ops_tilelang.attention.nsa.contract import MAX_TOKENS, Settings

# The rows of one warpgroup's GEMM, and the most keys in one step.
TILE = 64
WARPGROUP = 128  # threads
# How many numbers the gradient kernels read for each row. `row_constants.py` describes them.
ROW_CONSTANTS = 4


class Heads(NamedTuple):
    kv: int
    group: int  # the query heads for each KV head
    dim: int
    dtype: str

    @property
    def query(self) -> int:
        return self.kv * self.group


class BandArguments(NamedTuple):
    """A band in which key `c` stands for the `size` tokens from `c << stride_bits` on.

    A position sees the key if the last of those tokens is that position, or at most `window` before
    it. By default, this is causal attention to single tokens.
    """

    size: Any = 1
    stride_bits: Any = 0
    window: Any = MAX_TOKENS

    @classmethod
    def of_entries(cls, settings: Settings) -> Self:
        """The band of the compressed branch."""
        return cls(settings.kernel_size, settings.stride_bits)
