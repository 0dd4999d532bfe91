"""Launches the kernel that writes the cache."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._ascend.slots import launches
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.cache import as_pages
from cann_ops_tilelang.attention.mla.formats import ROPE_DIM

from . import programs
from .support import supported_format


def store_mla_kv(
    latent: Tensor,
    rope: Tensor | None,
    cache: Tensor,
    slot_mapping: Tensor,
    cache_format: str | None,
    _kv_scale: float,
) -> None:
    kv_format = supported_format("store_mla_kv", cache, cache_format)
    chip = chip_of(cache.device)
    kernels = chip.load(programs.writer, kv_format, dtype_name(slot_mapping))
    if not cache.numel():
        return
    rows = as_pages(cache).view(torch.uint8)
    if rows.shape[1] == 1:  # a range of slots ends with its page, so make one page of all
        rows = rows.transpose(0, 1)
    latent, slots = as_aligned(latent, strided=True), slot_mapping.contiguous()
    rotary = latent[:, :ROPE_DIM] if rope is None else as_aligned(rope, strided=True)
    for part in launches(len(slots)):
        kernels.store(
            latent=latent[part],
            rope=rotary[part],
            cache=rows,
            slot_mapping=slots[part],
            has_rope=int(rope is not None),
        )
