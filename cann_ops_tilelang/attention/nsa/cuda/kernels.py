"""The programs that each op may launch, whatever its lengths, and their compiled kernels."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from cann_ops_tilelang import _cuda
from cann_ops_tilelang.attention.nsa.contract import Settings
from cann_ops_tilelang.attention.nsa.cuda import (
    gates,
    key_gradients,
    positions,
    query_major,
    windows,
)
from cann_ops_tilelang.attention.nsa.cuda.choose_blocks import choose_program
from cann_ops_tilelang.attention.nsa.cuda.key_major import partial_forward_program
from cann_ops_tilelang.attention.nsa.cuda.partials import merge_program
from cann_ops_tilelang.attention.nsa.cuda.plan import Blocks, Heads
from cann_ops_tilelang.attention.nsa.cuda.routing import route_program

Programs = dict[str, _cuda.Program]


def selected_forward(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    return {
        "blocks_forward": query_major.forward_program(heads, blocks, arch),
        "route": route_program(blocks),
        "partial_forward": partial_forward_program(heads, blocks, arch),
        "merge_outputs": merge_program(heads, blocks, weighted=True),
    }


def selected_backward(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    return {
        "delta": gates.delta_program(heads.dim, heads.dtype, gated=False),
        "blocks_query_gradient": query_major.query_gradient_program(heads, blocks, arch),
        "route": route_program(blocks),
        "blocks_key_gradients": key_gradients.blocks_gradient_program(heads, blocks, arch),
        "merge_gradients": merge_program(heads, blocks, weighted=False),
        "narrow_sums": key_gradients.narrow_program(heads.dim, heads.dtype),
    }


def native_forward(heads: Heads, settings: Settings, arch: str) -> Programs:
    return selected_forward(heads, Blocks(settings.block_size, settings.topk), arch) | {
        "band_forward": query_major.forward_program(heads, None, arch),
        "choose_blocks": choose_program(heads, settings, arch),
        "mix": gates.mix_program(heads.dim, heads.dtype),
    }


def native_backward(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    return selected_backward(heads, blocks, arch) | {
        "delta": gates.delta_program(heads.dim, heads.dtype, gated=True),
        "band_query_gradient": query_major.query_gradient_program(heads, None, arch),
        "band_key_gradients": key_gradients.band_gradient_program(heads, arch),
    }


def compression(dim: int, dtype: str, arch: str) -> Programs:
    return {"unfold": windows.unfold_program(dim, dtype), "fold": windows.fold_program(dim, dtype)}


def locating(arch: str) -> Programs:
    return {"locate": positions.locate_program()}


def rotation(dim: int, dtype: str, arch: str) -> Programs:
    return {"rotate": positions.rotate_program(dim, dtype)}


class Gpu(NamedTuple):
    kernels: dict[str, _cuda.Kernel]
    sms: int


@functools.cache
def load(device: torch.device, programs: Callable[..., Programs], *settings: Hashable) -> Gpu:
    arch = _cuda.bf16_architecture(device)
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    return Gpu(_cuda.build(programs(*settings, arch), arch), sms)
