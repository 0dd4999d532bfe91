"""What the kernels of both passes are compiled for, and how a call is cut up."""

from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang._sizes import ceil_div, even_share
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang.mhc.pre.contract import gate_rows

FRACTAL = 16  # the rows of the cube's smallest matrix
GROUP = 256  # tokens: a chunk starts at a multiple of it, and so at one of every kernel's tile

_MAX_CHUNK = 2**16  # tokens, which bounds the workspace where they are narrow
# TileLang gives a copy the bytes from token to token as an int32.
_MAX_DEPTH = 2**28


class Form(NamedTuple):
    streams: int = 4
    gates: int = 3
    dtype: str = "bfloat16"

    @classmethod
    def of(cls, residual: Tensor, scale: Tensor) -> "Form":
        streams, channels = residual.shape[-2:]
        if streams * channels > _MAX_DEPTH:
            raise ValueError(
                f"on Ascend, residual's n * C must be at most {_MAX_DEPTH}, "
                f"got {streams * channels}"
            )
        return cls(streams, len(scale), dtype_name(residual))

    @property
    def rows(self) -> int:
        """Of the weight."""
        return sum(gate_rows(self.streams)[: self.gates])

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def parts(self) -> int:
        """How many BF16 parts the cube gets of the streams."""
        return 1 if self.dtype == "bfloat16" else 2


def padded(rows: int) -> int:
    return ceil_div(rows, FRACTAL) * FRACTAL


def split_depth(rows: int) -> int:
    """The columns of the weight that fit half of L1.

    This fixes the order of the projection's sums, so it must not depend on the number of tokens.
    """
    return 2048 if rows <= 32 else 1024 if rows <= 64 else 512


def chunk_tokens(form: Form, tokens: int, channels: int, l2_bytes: int) -> int:
    """A chunk's streams and their parts take at most half of L2, unless it is one group."""
    token_bytes = form.streams * channels * (form.itemsize + (4 if form.parts > 1 else 0))
    most = min(l2_bytes // 2 // token_bytes, _MAX_CHUNK)
    return GROUP * even_share(ceil_div(tokens, GROUP), max(most // GROUP, 1))
