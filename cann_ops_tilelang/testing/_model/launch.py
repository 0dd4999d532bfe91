"""Run one lowered kernel on the model."""

import ctypes
import heapq
import struct
import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cann_ops_tilelang._ascend.lowering import CAPACITY, Lowered, lower
from cann_ops_tilelang._jit.programs import Program

from . import build
from .arguments import bind, evaluate
from .l2 import L2
from .results import AscendModelError, Estimate
from .translate import translate

_PIPES = [
    f"{core} {pipe}"
    for core in ("cube", "vector")
    for pipe in ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
]
_SSBUF_BYTES = 1024  # for each of an AI core's three cores that the kernel uses
_LOCK = threading.Lock()  # the machine is global to the process


class _Argument(ctypes.Structure):
    """As in machine.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("bytes", ctypes.c_int64),
        ("stamps", ctypes.c_void_p),
        ("storage_offset", ctypes.c_int64),
    )


class _Launch(ctypes.Structure):
    """As in machine.h."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("values", ctypes.POINTER(ctypes.c_int64)),
        ("arguments", ctypes.POINTER(_Argument)),
        ("argument_count", ctypes.c_int64),
        ("blocks", ctypes.c_int64),
        ("first_core", ctypes.c_int64),
        ("last_core", ctypes.c_int64),
        ("memory_bytes", ctypes.c_int64 * (len(CAPACITY) + 1)),
        ("seed", ctypes.c_int64),
        ("poison", ctypes.c_int64),
        ("times", ctypes.c_void_p),
        ("bytes_read", ctypes.c_int64),
        ("bytes_written", ctypes.c_int64),
        ("stamp", ctypes.c_int64),
        ("resident", ctypes.c_void_p),
        ("reread", ctypes.c_void_p),
        ("from_gm", ctypes.c_int64),
        ("into_l2", ctypes.c_int64),
        ("past_l2", ctypes.c_int64),
    )


def launch(
    program: Program,
    args: Sequence[Tensor | int | float],
    *,
    seed: int,
    poison: int,
    edit: Callable[[str], str] | None,
    cube_cores: int,
    l2: L2,
) -> Estimate:
    lowered = lower(program)
    translation = translate(edit(lowered.source) if edit else lowered.source)
    values = bind(program, args)
    names, cores = translation.parameters, translation.cores
    times = np.zeros((max(evaluate(lowered.blocks, values), 0), 1 + len(_PIPES)))
    try:
        kernel = build.kernel(translation.source).ascend_model_kernel
        run = build.machine().ascend_model_run
        run.restype = ctypes.c_char_p
        with _LOCK:
            record = _Launch(
                ctypes.cast(kernel, ctypes.c_void_p),
                (ctypes.c_int64 * len(names))(*(_word(values[name]) for name in names)),
                (_Argument * len(names))(*(_argument(name, values[name], l2) for name in names)),
                argument_count=len(names),
                blocks=len(times),
                first_core=cores[0],
                last_core=cores[-1],
                memory_bytes=(*_memory(lowered), _SSBUF_BYTES * len(cores)),
                seed=seed,
                poison=poison,
                times=times.ctypes.data,
                stamp=l2.begin_launch(),
                resident=l2.resident.ctypes.data,
                reread=l2.reread.ctypes.data,
            )
            if fault := run(ctypes.byref(record)):
                raise AscendModelError(fault.decode())
            traffic = l2.end_launch(record.from_gm, record.into_l2, record.past_l2)
    except AscendModelError as error:
        raise AscendModelError(f"{lowered.name}: {error}") from None
    core_cycles, *busy = _last_core(times, cube_cores if 0 in cores else 2 * cube_cores)
    return Estimate(
        lowered.name,
        max(core_cycles, traffic.cycles),
        {pipe: cycles for pipe, cycles in zip(_PIPES, busy, strict=True) if cycles},
        record.bytes_read,
        record.bytes_written,
        core_cycles,
        traffic.cycles,
        traffic.gm_bytes,
        traffic.l2_bytes,
    )


def _memory(lowered: Lowered) -> list[int]:
    # The GEMM template of TileLang uses L0A and L0B without allocating them.
    return [
        CAPACITY[name] if name in ("L0A", "L0B") and not size else size
        for name, size in lowered.memory.items()
    ]


def _last_core(times: NDArray[np.float64], cores: int) -> list[float]:
    """The summed times of the core that ends last, if each block goes to the first that is free."""
    totals = [[0.0] * times.shape[1]] * cores
    for block in times:
        heapq.heapreplace(totals, (block + totals[0]).tolist())
    return max(totals)


def _argument(name: str, value: Tensor | int | float, l2: L2) -> _Argument:
    if not isinstance(value, Tensor):
        return _Argument(name.encode())
    offset = value.storage_offset() * value.itemsize
    return _Argument(name.encode(), _span(value), l2.stamps(value).ctypes.data, offset)


def _word(value: Tensor | int | float) -> int:
    if isinstance(value, Tensor):
        return value.data_ptr()
    return struct.unpack("i", struct.pack("f", value))[0] if isinstance(value, float) else value


def _span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.itemsize
