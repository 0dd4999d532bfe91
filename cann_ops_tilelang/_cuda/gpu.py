"""The GPU that a launcher talks to."""

import functools
from collections.abc import Hashable

import torch
from tilelang.contrib import nvcc
from torch import Tensor

from cann_ops_tilelang._cuda import compiler
from cann_ops_tilelang._jit import index
from cann_ops_tilelang._jit.launch import EntryPoint
from cann_ops_tilelang._jit.loader import Listing, Loader

# For each kind of tensor core: the first compute capability to have it, and the families that do.
_TENSOR_CORES = {
    "BF16": ((8, 0), "Ampere, Ada, Hopper, Blackwell"),
    "FP8": ((8, 9), "Ada, Hopper, Blackwell"),
}


class Gpu(Loader):
    def __init__(self, arch: str, sms: int) -> None:
        super().__init__()
        self.arch, self.sms = arch, sms

    def entry_points(
        self, listing: Listing, settings: tuple[Hashable, ...]
    ) -> dict[str, EntryPoint]:
        tools = compiler.target_of(self.arch), nvcc.toolchain_stamp()
        description = repr((listing.__module__, listing.__name__, settings, tools))
        if (found := index.read(description)) is not None:
            return found
        built = compiler.build(listing(*settings, self.arch), self.arch)
        index.write(description, built)
        return {name: compiled.entry_point for name, compiled in built.items()}


def gpu_of(tensor: Tensor, tensor_cores: str = "BF16") -> Gpu:
    return _gpu(tensor.get_device(), tensor_cores)


@functools.cache
def _gpu(device: int, tensor_cores: str) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    major, minor = properties.major, properties.minor
    oldest, families = _TENSOR_CORES[tensor_cores]
    if torch.version.hip or (major, minor) < oldest:
        raise RuntimeError(
            f"this op needs an NVIDIA GPU with {tensor_cores} tensor cores (compute capability "
            f"{oldest[0]}.{oldest[1]} or later: {families}), "
            f"got {properties.name} ({major}.{minor})"
        )
    return Gpu(f"sm_{major}{minor}{'a' if major >= 9 else ''}", properties.multi_processor_count)
