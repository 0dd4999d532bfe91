"""Launches the kernel that writes the cache."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._ascend.slots import launches
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.cache import ROPE_DIM, as_pages, is_quantized

from . import programs


def store_mla_kv(latent: Tensor, rope: Tensor | None, cache: Tensor, slot_mapping: Tensor) -> None:
    settings = is_quantized(cache), dtype_name(slot_mapping)
    kernels = chip_of(cache.device).load(programs.writer, *settings)
    if not cache.numel():
        return
    rows = as_pages(cache).view(torch.uint8)
    if rows.shape[1] == 1:  # a run of slots ends with its page
        rows = rows.transpose(0, 1)
    latent, slots = as_aligned(latent, strided=True), slot_mapping.contiguous()
    rotary = latent[:, :ROPE_DIM] if rope is None else as_aligned(rope, strided=True)
    for part in launches(len(slots)):
        kernels.store(latent[part], rotary[part], rows, slots[part], int(rope is not None))
