"""The formats of MLA's cache: which bytes of a token's row hold which part of its key.

    BF16         | 512 latent values in BF16 | 64 RoPE values in BF16 |                 1152 bytes
    FP8_PLAIN    | 512 latent values in E4M3 | 64 RoPE values in E4M3 |                  576 bytes
    FP8_DS_MLA   | 512 latent values in E4M3 | 4 FP32 scales | 64 RoPE values in BF16 |  656 bytes
    VLLM_ASCEND  | 512 latent values in E4M3 | 64 RoPE values in BF16 | 4 FP32 scales |  656 bytes
    FP8_V4       | 448 latent values in E4M3 | 64 RoPE values in BF16 |                  576 bytes
                 and after the last row of the page, | 7 exponents | 0 |                   8 bytes

A key is the latent values and then the RoPE values, and its first 512 columns are also the value.
So in FP8_V4, whose keys have only 512, the value includes the RoPE values.

`cache.py` says how the rows lie in a tensor.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._torch.fp8 import E4M3_MAX

# The widths that the kernels compute with, however the keys are stored. A query and a key have
# KEY_DIM columns, or only LATENT_DIM. The first LATENT_DIM are also the value.
LATENT_DIM, ROPE_DIM = 512, 64
KEY_DIM = LATENT_DIM + ROPE_DIM

QUANTIZED_DTYPES = (torch.uint8, torch.float8_e4m3fn)


class CacheFormat(NamedTuple):
    """A token's row, which starts with its latent values. Offsets are in bytes from there.

    Kernels are compiled for a format, and its `repr` is part of their key in the kernel cache. So
    its fields must be plain values, which print the same in every process.
    """

    quantized: bool  # whether the latent values are E4M3, or else BF16
    latent_dim: int
    rope_at: int
    row_bytes: int
    rope_dim: int = ROPE_DIM
    quantized_rope: bool = False  # the same for the RoPE values
    # The rest describes the scales of the latent values, and is 0 in a format without any.
    scale_group: int = 0  # how many consecutive values share a scale
    scale_bytes: int = 0  # 4 for FP32, or 1 for only its exponent: byte e stands for 2^(e - 127)
    scales_at: int = 0  # in the row, or in the tail if there is one
    # A page of P tokens holds P rows and then P *tails* of this size, in the same order.
    tail_bytes: int = 0
    min_absmax: float = 0.0  # the writer takes a group's largest magnitude to be at least this

    @property
    def key_dim(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def scale_count(self) -> int:
        return self.latent_dim // self.scale_group if self.scale_group else 0

    @property
    def token_bytes(self) -> int:
        return self.row_bytes + self.tail_bytes

    @property
    def uses_kv_scale(self) -> bool:
        """Whether a key is its stored values times the call's `kv_scale`, which is otherwise 1."""
        return self.quantized and not self.scale_group


# In the two formats without scales, a row may also end after its latent values, if the model has
# no RoPE values or keeps them in a tensor of their own. So kernels read its width from the tensor.
BF16 = CacheFormat(quantized=False, latent_dim=512, rope_at=1024, row_bytes=1152)

# The format of SGLang and FlashInfer.
FP8_PLAIN = CacheFormat(
    quantized=True, latent_dim=512, rope_at=512, row_bytes=576, quantized_rope=True
)

# The format of FlashMLA and vLLM, whose scale is `max(absmax / 448, 1e-4)` before it is rounded up.
FP8_DS_MLA = CacheFormat(
    quantized=True,
    latent_dim=512,
    rope_at=528,
    row_bytes=656,
    scale_group=128,
    scale_bytes=4,
    scales_at=512,
    min_absmax=E4M3_MAX * 1e-4,
)

VLLM_ASCEND = FP8_DS_MLA._replace(rope_at=512, scales_at=640)

# The format of DeepSeek-V4, whose scale is `max(absmax, 1e-4) / 448` before it is rounded up.
FP8_V4 = CacheFormat(
    quantized=True,
    latent_dim=448,
    rope_at=448,
    row_bytes=576,
    scale_group=64,
    scale_bytes=1,
    tail_bytes=8,
    min_absmax=1e-4,
)

# The values of the argument `cache_format`, which tells apart the formats of the same size.
NAMED = {"fp8_ds_mla": FP8_DS_MLA, "vllm_ascend": VLLM_ASCEND}


def format_of(cache: Tensor, name: str | None = None) -> CacheFormat:
    """That of a cache which `cache.check_format` has accepted.

    The CPU also takes rows of FP32 and of any width. For those, only `quantized` is right.
    """
    if cache.dtype not in QUANTIZED_DTYPES:
        return BF16
    width = cache.shape[-1]
    if width == FP8_DS_MLA.token_bytes:
        return FP8_DS_MLA if name is None else NAMED[name]
    return FP8_V4 if width == FP8_V4.token_bytes else FP8_PLAIN
