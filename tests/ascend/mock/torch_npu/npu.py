"""`torch.npu`: two small 950s, on which all work is done by the time that it is queued."""

import collections
import contextlib
import itertools
import time
from types import SimpleNamespace

import torch

from . import runtime

is_mock = True
name = "Ascend950PR_mock"

_handles = itertools.count(0x1000, 0x10)


class Stream:
    def __init__(self):
        self.npu_stream = next(_handles)


_streams = [Stream(), Stream()]


class Event:
    def __init__(self, enable_timing=False):
        self._time = None

    def record(self):
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return (end._time - self._time) * 1e3


def is_available():
    return True


is_initialized = is_available


def _is_in_bad_fork():
    return False


def device_count():
    return len(_streams)


def current_device():
    return runtime.DEVICE.value


def current_stream(device=None):
    return _streams[current_device() if device is None else device]


@contextlib.contextmanager
def device(index):
    before, runtime.DEVICE.value = current_device(), index
    try:
        yield
    finally:
        runtime.DEVICE.value = before


@contextlib.contextmanager
def stream(chosen):
    before, _streams[current_device()] = current_stream(), chosen
    try:
        yield
    finally:
        _streams[current_device()] = before


def get_device_name(device=None):
    return name


def get_device_properties(device=None):
    runtime.watch_tilelang()
    cores = runtime.CUBE_CORES
    return SimpleNamespace(cube_core_num=cores, vector_core_num=2 * cores, total_memory=2**30)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_rng_state(device=None):
    return torch.get_rng_state()


def memory_stats(device=None):
    return collections.defaultdict(int)


def _nothing_to_do(*args):
    pass


synchronize = manual_seed_all = set_rng_state = reset_peak_memory_stats = _nothing_to_do
