"""Additions to TileLang's Ascend dialect, for kernels that place their own synchronisation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.ascend.language as T
from tilelang import PassConfigKey
from tilelang.ascend.language import simd as S

# TileLang's builder passes Python numbers, IR nodes and its own proxies through the same names.
Scalar = Any
Vector = Any
Buffer = Any


LANES = 64  # 32-bit elements in a vector register
SHORT_LANES = 128  # 16-bit elements in one
BYTE_LANES = 256  # 8-bit elements in one

KEEP_IN_L2 = "NORMAL_FV"  # for what the next kernel reads: by default a store to GM bypasses L2
BYPASS_L2 = "NOTALLOC_KEEP"  # for a load of what is read once, and would evict what is not


def schedule_by_hand() -> None:
    """Keep the kernel's statement order, mutexes and buffers as they are written."""
    T.annotate_pass_configs(
        {
            PassConfigKey.TL_ENABLE_AUTO_SCHEDULE: False,
            PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE: True,
        }
    )


@contextmanager
def on_pipe(pipe: str, *mutexes: Scalar) -> Iterator[None]:
    """Run the body on `pipe` once every earlier holder of `mutexes` has finished.

    A core has 32 mutexes, granted in program order. With one per buffer, a pipe waits for exactly
    the buffers it touches, and there are no flags to prime before a loop or to drain after it.
    """
    for mutex in mutexes:
        T.evaluate(T.ascend_get_buf(f"PIPE_{pipe}", mutex))
    yield
    for mutex in mutexes:
        T.evaluate(T.ascend_rls_buf(f"PIPE_{pipe}", mutex))


def hardware_loop(count: Scalar) -> Any:
    """A loop inside `T.SimdVF`. Only with a 16-bit counter does it run without branches."""
    return T.serial(T.uint16(0), short(count))


def short(index: Scalar) -> Scalar:
    """`index` in 16 bits. TileLang computes an address in 64 bits unless it can bound its terms."""
    return T.cast(index, "uint16")


@T.macro
def materialize(value: Scalar) -> Scalar:
    """Compute `value` here, once. TileLang would otherwise inline it, even into vector loops."""
    register = T.alloc_var(value.dtype)
    register = value
    return register


def share(items: Scalar, core: Scalar, cores: Scalar) -> Scalar:
    """How many of `items` fall to `core` when they are assigned to the cores round-robin."""
    return (items + (cores - 1 - core)) // cores


def as_type(vector: Vector, dtype: str) -> Vector:
    """The register's bits as lanes of `dtype`."""
    return T.reinterpret(vector, f"{dtype}x{8 * BYTE_LANES // T.dtype(dtype).bits}")


def below(first: Scalar, limit: Scalar) -> Vector:
    """The mask of the 32-bit lanes for which `first + lane < limit`."""
    return S.vcmps(S.vci(first, "int32"), limit, op="lt")


def lane_sum(vector: Vector, mask: Vector = None) -> Vector:
    """The sum of the lanes in `mask`, in every lane."""
    return S.vdupv(S.vcadd(vector, mask))
