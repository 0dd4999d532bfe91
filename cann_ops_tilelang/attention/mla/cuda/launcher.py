"""Sparse MLA and its writer on a GPU."""

from torch import Tensor

from cann_ops_tilelang._arguments import dtype_name
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._in_place import aligned_rows
from cann_ops_tilelang.attention.mla.cache import as_pages, is_quantized
from cann_ops_tilelang.attention.mla.cuda import programs


def store_mla_kv(latent: Tensor, rope: Tensor | None, cache: Tensor, slot_mapping: Tensor) -> None:
    quantized = is_quantized(cache)
    gpu = gpu_of(cache, "FP8" if quantized else "BF16")
    kernels = gpu.load(programs.writer, quantized, dtype_name(slot_mapping))
    if not cache.numel() or not slot_mapping.shape[0]:
        return
    latent = aligned_rows(latent)
    inputs = latent, latent if rope is None else aligned_rows(rope)
    kernels.store(*inputs, as_pages(cache), slot_mapping.contiguous(), int(rope is not None))
