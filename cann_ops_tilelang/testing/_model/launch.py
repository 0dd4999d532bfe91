"""Run one lowered kernel on the model."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence

from tilelang import tvm
from torch import Tensor

from cann_ops_tilelang._ascend.lowering import CAPACITY, lower
from cann_ops_tilelang._programs import Program

from . import build
from .results import AscendModelError, Estimate
from .translate import translate

_PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
_LOCK = threading.Lock()  # the machine is global to the process


class _Launch(ctypes.Structure):
    """As in machine.h."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_int64)),
        ("argument_bytes", ctypes.POINTER(ctypes.c_int64)),
        ("argument_names", ctypes.POINTER(ctypes.c_char_p)),
        ("argument_count", ctypes.c_int64),
        ("blocks", ctypes.c_int64),
        ("first_core", ctypes.c_int64),
        ("last_core", ctypes.c_int64),
        ("memory_bytes", ctypes.c_int64 * len(CAPACITY)),
        ("seed", ctypes.c_int64),
        ("poison", ctypes.c_int64),
        ("cycles", ctypes.c_double),
        ("busy", ctypes.c_double * len(_PIPES) * 2),
        ("bytes_read", ctypes.c_int64),
        ("bytes_written", ctypes.c_int64),
    )


def launch(
    program: Program,
    args: Sequence[Tensor | int | float],
    seed: int,
    poison: int,
    edit: Callable[[str], str] | None,
) -> Estimate:
    lowered = lower(program)
    translation = translate(edit(lowered.source) if edit else lowered.source)
    values = _bind(program, args)
    ordered = [values[name] for name in translation.parameters]
    words = ctypes.c_int64 * len(ordered)
    # The GEMM template of TileLang uses L0A and L0B without allocating them.
    memory = [
        CAPACITY[name] if name in ("L0A", "L0B") and not size else size
        for name, size in lowered.memory.items()
    ]
    try:
        record = _Launch(
            ctypes.cast(build.kernel(translation.source).ascend_model_kernel, ctypes.c_void_p),
            words(*map(_word, ordered)),
            words(*(_span(value) if isinstance(value, Tensor) else 0 for value in ordered)),
            (ctypes.c_char_p * len(ordered))(*map(str.encode, translation.parameters)),
            len(ordered),
            _evaluate(lowered.blocks, values),
            translation.cores[0],
            translation.cores[-1],
            tuple(memory),
            seed,
            poison,
        )
        run = build.machine().ascend_model_run
        run.restype = ctypes.c_char_p
        with _LOCK:
            if fault := run(ctypes.byref(record)):
                raise AscendModelError(fault.decode())
    except AscendModelError as error:
        raise AscendModelError(f"{lowered.name}: {error}") from None
    busy = {
        f"{core} {pipe}": cycles
        for core, pipes in zip(("cube", "vector"), record.busy, strict=True)
        for pipe, cycles in zip(_PIPES, pipes, strict=True)
        if cycles
    }
    return Estimate(lowered.name, record.cycles, busy, record.bytes_read, record.bytes_written)


Values = dict[str, Tensor | int | float]


def _bind(program: Program, args: Sequence[Tensor | int | float]) -> Values:
    """Name each argument and dynamic size, with the checks that TileLang's host code makes."""
    if len(args) != len(program.params):
        raise TypeError(f"the program takes {len(program.params)} arguments, got {len(args)}")
    values: Values = {}
    sizes = []
    for parameter, arg in zip(program.params, args, strict=True):
        buffer = program.buffer_map.get(parameter)
        values[parameter.name if buffer is None else buffer.data.name] = arg
        if buffer is None:
            continue
        wanted = f"a CPU tensor of {buffer.dtype} and shape {list(buffer.shape)}"
        if not isinstance(arg, Tensor):
            raise TypeError(f"{buffer.name} must be {wanted}, got {type(arg).__name__}")
        complaint = (
            f"{buffer.name} must be {wanted}, with strides {list(buffer.strides)}, "
            f"got {arg.dtype} of shape {list(arg.shape)} and strides {arg.stride()} on {arg.device}"
        )
        if (
            not arg.is_cpu
            or f"torch.{buffer.dtype}" != str(arg.dtype)
            or arg.dim() != len(buffer.shape)
        ):
            raise ValueError(complaint)
        sizes += [(*pair, complaint) for pair in zip(buffer.shape, arg.shape, strict=True)]
        sizes += [
            (declared, stride, complaint)
            for declared, stride, size in zip(buffer.strides, arg.stride(), arg.shape, strict=False)
            if size > 1 or isinstance(declared, tvm.tirx.Var)
        ]
    for declared, size, _ in sizes:
        if isinstance(declared, tvm.tirx.Var):
            values.setdefault(declared.name, size)
    for declared, size, complaint in sizes:
        if _evaluate(declared, values) != size:
            raise ValueError(complaint)
    return values


def _evaluate(expression: tvm.tirx.PrimExpr, values: Values) -> int:
    if isinstance(expression, tvm.tirx.IntImm):
        return int(expression)
    if isinstance(expression, tvm.tirx.Var):
        return int(values[expression.name])
    known = {
        variable: tvm.tirx.const(values[variable.name], variable.dtype)
        for variable in tvm.tirx.analysis.undefined_vars(expression)
    }
    return int(tvm.arith.Analyzer().simplify(tvm.tirx.stmt_functor.substitute(expression, known)))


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
