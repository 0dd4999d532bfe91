"""The GPU that a launcher talks to."""

import functools
from collections.abc import Hashable

import torch
from tilelang.contrib import nvcc
from torch import Tensor

from cann_ops_tilelang._cuda import compiler, occupancy
from cann_ops_tilelang._jit import index
from cann_ops_tilelang._jit.launch import EntryPoint
from cann_ops_tilelang._jit.loader import Listing, Loader


class Gpu(Loader):
    def __init__(self, arch: str, sms: int, device: int | None = None) -> None:
        """Without a `device` it can still plan and compile."""
        super().__init__()
        self.arch, self.sms, self.device = arch, sms, device
        self.resident_clusters = functools.cache(self._resident_clusters)

    def _resident_clusters(self, size: int) -> int:
        if self.device is None:
            return self.sms // size
        return occupancy.resident_clusters(self.device, size)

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


def gpu_of(tensor: Tensor) -> Gpu:
    return _gpu(tensor.get_device())


@functools.cache
def _gpu(device: int) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    major, minor = properties.major, properties.minor
    if torch.version.hip or major < 8:
        raise RuntimeError(
            "this op needs an NVIDIA GPU with BF16 tensor cores (compute capability 8.0 or later: "
            f"Ampere, Ada, Hopper, Blackwell), got {properties.name} ({major}.{minor})"
        )
    arch = f"sm_{major}{minor}{'a' if major >= 9 else ''}"
    return Gpu(arch, properties.multi_processor_count, device)
