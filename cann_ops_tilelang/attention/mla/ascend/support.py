"""The formats that the kernels take. A launcher refuses any other before it does anything."""

from torch import Tensor

from cann_ops_tilelang.attention.mla.formats import BF16, NAMED, CacheFormat, format_of


def supported_format(op: str, cache: Tensor, name: str | None) -> CacheFormat:
    cache_format = format_of(cache, name)
    if cache_format not in (BF16, *NAMED.values()):
        raise NotImplementedError(
            f"{op} has Ascend kernels only for caches in bfloat16 and of 656 bytes, got "
            f"{cache.dtype} with a last size of {cache.shape[-1]}"
        )
    return cache_format
