"""The formats of MLA's cache: which bytes of a token's row hold which part of its key.

    BF16        | 512 latent values in BF16 | 64 RoPE values in BF16 |                 1152 bytes
    FP8_DS_MLA  | 512 latent values in E4M3 | 4 FP32 scales | 64 RoPE values in BF16 |  656 bytes

`cache.py` says how the rows lie in a tensor.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._torch.fp8 import E4M3_MAX

# The widths that the kernels compute with, however the keys are stored. A query and a key have
# KEY_DIM columns, or LATENT_DIM in a model without RoPE. The first LATENT_DIM are also the value.
LATENT_DIM, ROPE_DIM = 512, 64
KEY_DIM = LATENT_DIM + ROPE_DIM


class CacheFormat(NamedTuple):
    """A token's row, which starts with its latent values. Offsets are in bytes from there.

    Kernels are compiled for a format, and its `repr` is part of their key in the kernel cache. So
    its fields must be plain values, which print the same in every process.
    """

    quantized: bool  # whether the latent values are E4M3, or else BF16
    latent_dim: int
    rope_dim: int  # the RoPE values are always BF16
    rope_at: int
    row_bytes: int
    # The rest describes the FP32 scales, and is 0 in a format without any.
    scale_group: int = 0  # how many consecutive latent values share a scale
    scales_at: int = 0
    min_absmax: float = 0.0  # the writer takes a group's largest magnitude to be at least this

    @property
    def scale_count(self) -> int:
        return self.latent_dim // self.scale_group


# A row may also end after its latent values, if the model has no RoPE values or keeps them in a
# tensor of their own. So kernels read the width of these rows from the tensor.
BF16 = CacheFormat(quantized=False, latent_dim=512, rope_dim=64, rope_at=1024, row_bytes=1152)

# The format of FlashMLA and vLLM, whose scale is `max(absmax / 448, 1e-4)` before it is rounded up.
FP8_DS_MLA = CacheFormat(
    quantized=True,
    latent_dim=512,
    rope_dim=64,
    rope_at=528,
    row_bytes=656,
    scale_group=128,
    scales_at=512,
    min_absmax=E4M3_MAX * 1e-4,
)


def format_of(cache: Tensor) -> CacheFormat:
    """The CPU also takes rows of FP32 and of any width. For those, only `quantized` is right."""
    return FP8_DS_MLA if cache.dtype == torch.uint8 else BF16
