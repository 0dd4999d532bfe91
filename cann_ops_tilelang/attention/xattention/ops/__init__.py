"""XAttention's public functions, and their registration."""

from types import ModuleType


def cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.xattention.cuda import launcher

    return launcher
