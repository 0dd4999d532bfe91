"""NSA's functions, and their registration."""

from types import ModuleType


def cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.nsa.cuda import launcher

    return launcher
