"""What the Ascend kernels can't read or write. A launcher refuses it before it does anything."""

from torch import Tensor

from cann_ops_tilelang.attention.mla.formats import BF16, FP8_DS_MLA, CacheFormat, format_of


def supported_format(op: str, cache: Tensor, name: str | None) -> CacheFormat:
    cache_format = format_of(cache, name)
    if cache_format not in (BF16, FP8_DS_MLA):
        raise NotImplementedError(
            f"{op} has Ascend kernels only for caches in bfloat16 and in the format 'fp8_ds_mla', "
            f"got {cache.dtype} with a last size of {cache.shape[-1]} and cache_format={name!r}"
        )
    return cache_format


def refuse_extra(extra_kv: Tensor | None) -> None:
    if extra_kv is not None:
        raise NotImplementedError("sparse_mla has no Ascend kernels for extra_kv")
