"""The GPU that a launcher talks to, and the one way in which it gets its kernels."""

import functools
from collections.abc import Callable, Hashable
from types import SimpleNamespace

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import compiler, index
from cann_ops_tilelang._programs import Programs

# For each kind of tensor core: the first compute capability to have it, and the families that do.
_TENSOR_CORES = {
    "BF16": ((8, 0), "Ampere, Ada, Hopper, Blackwell"),
    "FP8": ((8, 9), "Ada, Hopper, Blackwell"),
}


class Gpu:
    def __init__(self, arch: str, sms: int) -> None:
        self.arch, self.sms = arch, sms
        self.load = functools.cache(self._load)

    def _load(self, listing: Callable[..., Programs], *settings: Hashable) -> SimpleNamespace:
        """The kernels of one list in a `programs.py`, as attributes. They are compiled once."""
        target = compiler.target_of(self.arch)
        description = repr((listing.__module__, listing.__name__, settings, target))
        kernels = index.read(description)
        if kernels is None:
            built = compiler.build(listing(*settings, self.arch), self.arch)
            index.write(description, built)
            kernels = {name: compiled.kernel for name, compiled in built.items()}
        return SimpleNamespace(**kernels)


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
