"""A GPU that takes notes, so that the CUDA launchers run on CPU tensors, with nothing compiled."""

import functools
from typing import NamedTuple

from tilelang import tvm

from cann_ops_tilelang._cuda import gpu
from cann_ops_tilelang._jit.launch import EntryPoint, parameters_of
from cann_ops_tilelang._torch.library import OPS


class Launch(NamedTuple):
    kernel: str
    program: object
    arguments: dict


@functools.cache
def _traced(listing, settings, arch):
    return {name: trace() for name, trace in listing(*settings, arch).items()}


class Recorder(gpu.Gpu):
    def __init__(self, monkeypatch, arch, sms=132):
        super().__init__(arch, sms)
        self.launches = []
        monkeypatch.setattr(gpu, "_gpu", lambda *_: self)
        for dispatch in OPS.values():
            if dispatch.contract.__module__.startswith("cann_ops_tilelang."):
                monkeypatch.setattr(dispatch, "reference", dispatch.cuda_launcher)

    def entry_points(self, listing, settings):
        return {
            name: EntryPoint(functools.partial(self._note, name, program), parameters_of(program))
            for name, program in _traced(listing, settings, self.arch).items()
        }

    def _note(self, name, program, *values):
        arguments = dict(zip(parameters_of(program), values, strict=True))
        check_arguments(name, program, arguments)
        self.launches.append(Launch(name, program, arguments))


def check_arguments(kernel, program, arguments):
    """What a compiled program checks: dtypes, and sizes and strides that agree across tensors."""
    sizes = {}

    def agrees(declared, given):
        if isinstance(declared, tvm.tirx.Var):
            return sizes.setdefault(declared, given) == given
        return not isinstance(declared, tvm.tirx.IntImm) or declared.value == given

    for parameter, (name, value) in zip(program.params, arguments.items(), strict=True):
        buffer, place = program.buffer_map.get(parameter), f"{kernel}({name}=...)"
        if buffer is None:
            kinds = (int, float) if "float" in str(parameter.dtype) else int
            assert isinstance(value, kinds), f"{place} got {value!r}"
        elif value is not None:
            assert value.dtype == buffer.dtype.as_torch(), f"{place} got {value.dtype}"
            assert value.dim() == len(buffer.shape), f"{place} got {value.shape}"
            assert all(map(agrees, buffer.shape, value.shape)), f"{place} got {value.shape}"
            for declared, stride, size in zip(
                buffer.strides, value.stride(), value.shape, strict=True
            ):
                assert size == 1 or agrees(declared, stride), f"{place} got {value.stride()}"
