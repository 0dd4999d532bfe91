"""A GPU that takes notes, so that the CUDA launchers run on CPU tensors, with nothing compiled."""

import functools
from typing import NamedTuple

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
        self.launches.append(Launch(name, program, arguments))
