"""The CUDA kernels behind `compress` and RoPE."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs


def rows(dim: int, dtype: str, arch: str) -> Programs:
    """The kernels that move rows of keys or values."""
    from . import rotate, windows

    return {
        "unfold": partial(windows.unfold_program, dim, dtype),
        "fold": partial(windows.fold_program, dim, dtype),
        "rotate": partial(rotate.rotate_program, dim, dtype),
    }


def locating(arch: str) -> Programs:
    from . import locate

    return {"locate": locate.locate_program}


def every(arch: str, dim: int = 128, **_: int) -> Programs:
    return rows(dim, "bfloat16", arch) | locating(arch)
