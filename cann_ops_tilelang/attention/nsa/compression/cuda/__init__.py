"""The kernels behind `compress` and RoPE on NVIDIA GPUs."""

from types import ModuleType


def import_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.nsa.compression.cuda import launcher

    return launcher
