"""Launches the kernel that writes the cache."""

from torch import Tensor

from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.cache import rows_of, tails_of
from cann_ops_tilelang.attention.mla.cuda import programs
from cann_ops_tilelang.attention.mla.formats import format_of


def store_mla_kv(
    latent: Tensor,
    rope: Tensor | None,
    cache: Tensor,
    slot_mapping: Tensor,
    cache_format: str | None,
    kv_scale: float,
) -> None:
    kv_format = format_of(cache, cache_format)
    kernels = gpu_of(cache).load(programs.writer, kv_format, dtype_name(slot_mapping))
    if not cache.numel() or not slot_mapping.shape[0]:
        return
    latent, rows = as_aligned(latent, strided=True), rows_of(cache, kv_format)
    kernels.store(
        latent=latent,
        rope=latent if rope is None else as_aligned(rope, strided=True),
        cache=rows,
        with_scales=tails_of(cache, kv_format) if kv_format.tail_bytes else rows,
        slot_mapping=slot_mapping.contiguous(),
        has_rope=int(rope is not None),
        kv_scale=kv_scale,
    )
