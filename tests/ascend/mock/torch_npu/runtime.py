"""Holds each launch that reaches the driver against the call of the kernel that caused it."""

import collections
import ctypes
import functools
import os
import re
from typing import NamedTuple

import torch

from . import tensors

# As few as the model has in the other tests, so that both use the same binaries.
CUBE_CORES = 2

# Global, so that TileLang finds it before any real one.
_DRIVER = ctypes.CDLL(f"{os.environ['ASCEND_HOME_PATH']}/libascendcl.so", ctypes.RTLD_GLOBAL)
DEVICE = ctypes.c_int32.in_dll(_DRIVER, "mock_device")

_ENTRY = re.compile(r"__global__ (__mix__\(.*?\)|\w+) void (\w+)_kernel\((.*)\) \{")
_SCALARS = {"float": ctypes.c_float} | {
    f"{kind}{bits}_t": getattr(ctypes, f"c_{kind}{bits}")
    for kind in ("int", "uint")
    for bits in (32, 64)
}


class Launch(NamedTuple):
    kernel: str
    cores: str  # the kernel's attribute: `__vector__`, `__cube__` or `__mix__(1, 2)`
    blocks: int
    device: int
    stream: int
    arguments: dict  # as the kernel's own signature reads them


launches = []
compiled = []  # the names of the programs that went to `tilelang.compile`


@ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_uint32, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t
)
def _on_launch(source, blocks, stream, packed, size):
    cores, kernel, signature = _ENTRY.search(source.decode()).groups()
    fields = [
        (name, ctypes.c_size_t if "*" in ctype else _SCALARS[ctype])
        for ctype, name in (parameter.rsplit(" ", 1) for parameter in signature.split(", "))
    ]
    layout = type("Arguments", (ctypes.Structure,), {"_fields_": fields})
    values = layout.from_buffer_copy(ctypes.string_at(packed, size))
    arguments = {name: getattr(values, name) for name, _ in fields}
    launches.append(Launch(kernel, cores, blocks, DEVICE.value, stream, arguments))


ctypes.c_void_p.in_dll(_DRIVER, "mock_launch").value = ctypes.cast(
    _on_launch, ctypes.c_void_p
).value


@functools.cache
def watch_tilelang():
    import tilelang

    compile_for_real = tilelang.compile

    def compile_and_watch(program, **options):
        compiled.append(str(program.attrs["global_symbol"]))
        return functools.partial(_call, compile_for_real(program, **options), program)

    tilelang.compile = compile_and_watch


def _call(kernel, program, *args):
    before = len(launches)
    kernel(*args)
    (launch,) = launches[before:]

    devices = {arg.device for arg in args if torch.is_tensor(arg)}
    assert devices == {torch.device("npu", launch.device)}, (launch, devices)
    assert launch.stream == torch.npu.current_stream().npu_stream, launch
    assert launch.blocks <= CUBE_CORES * (2 if launch.cores == "__vector__" else 1), launch
    given = _by_name(program, args)
    for name, value in launch.arguments.items():
        assert {value} == given[name], f"{launch.kernel} got {name} = {value}, not {given[name]}"

    if os.environ["MOCK_NPU_COMPUTES"]:
        from cann_ops_tilelang.testing import ascend_model

        with ascend_model(cores=CUBE_CORES) as model:
            model.launch(program, *map(tensors.on_host, args))


def _by_name(program, args):
    """The values that the call gives each name: addresses, sizes, strides and scalars."""
    given = collections.defaultdict(set)
    for parameter, arg in zip(program.params, args, strict=True):
        if (buffer := program.buffer_map.get(parameter)) is None:
            given[parameter.name].add(ctypes.c_float(arg).value if isinstance(arg, float) else arg)
            continue
        given[buffer.data.name].add(arg.data_ptr())
        declared, actual = [*buffer.shape, *buffer.strides], [*arg.shape, *arg.stride()]
        for size, value in zip(declared, actual, strict=False):
            given[getattr(size, "name", None)].add(value)
    return given
