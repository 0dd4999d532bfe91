"""Times one call: with events and CUPTI on CUDA, events on an NPU, and the clock on a CPU."""

import collections
import statistics
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cann_ops_tilelang._torch import devices
from cann_ops_tilelang.bench.workload import Call

# A card at its power limit slows down over tens of milliseconds, so these are part of the method.
_WARM_UP_SECONDS = 0.025
_MEASURED_SECONDS = 0.1
_FEWEST_RUNS, _MOST_RUNS = 3, 1000
# Twice the largest L2 cache, the Ascend 950's.
_FLUSH_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Latency:
    """In microseconds."""

    median: float
    p10: float
    p90: float
    runs: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Latency":
        deciles = [round(d, 2) for d in statistics.quantiles(samples, n=10, method="inclusive")]
        return cls(median=deciles[4], p10=deciles[0], p90=deciles[8], runs=len(samples))


class Activity(NamedTuple):
    start: float
    end: float
    name: str


def timer_name(device: torch.device) -> str:
    return {"cpu": "clock", "cuda": "cupti"}.get(device.type, "events")


def elapsed(call: Call, device: torch.device) -> Latency:
    """From a call's start to its end, any gaps between its kernels included."""
    if device.type == "cpu":
        runs = _warm_up(call, device)
        return Latency.of([_wall_seconds(call, device) * 1e6 for _ in range(runs)])

    flush = _flusher(device)
    runs = _warm_up(lambda: (flush(), call()), device)
    event = torch.get_device_module(device).Event
    pairs = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(runs)]
    for start, end in pairs:
        flush()
        start.record()
        call()
        end.record()
    devices.synchronize(device)
    return Latency.of([start.elapsed_time(end) * 1e3 for start, end in pairs])


def fastest(calls: Sequence[Call], device: torch.device) -> Call:
    return min(calls, key=lambda call: elapsed(call, device).median) if calls[1:] else calls[0]


def busy(call: Call, device: torch.device) -> tuple[Latency, dict[str, float]]:
    """The time that a GPU spends in a call's kernels, and each kernel's median share of it."""
    flush = _flusher(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning: Profiler clears events")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            # Starting the profiler lets the card cool, so the warm-up is inside it.
            runs = _warm_up(lambda: (flush(), call()), device)
            for _ in range(runs):
                flush()
                call()
            devices.synchronize(device)
    calls = split_into_calls(
        [
            Activity(event.time_range.start, event.time_range.end, event.name)
            for event in profile.events() or ()
            if event.device_type == torch.autograd.DeviceType.CUDA
        ]
    )[-runs:]
    if len(calls) < runs:
        raise RuntimeError("CUPTI recorded too few kernels; is another profiler attached?")
    stages = {name: round(statistics.median(c[name] for c in calls), 2) for name in calls[0]}
    return Latency.of([sum(times.values()) for times in calls]), stages


def split_into_calls(activities: Sequence[Activity]) -> list[dict[str, float]]:
    """Each call's time by kernel, from a trace in which every call follows a flush.

    A kernel may start early, and wait for the one before it. That time counts for the earlier one.
    """
    calls: list[dict[str, float]] = []
    ordered = sorted(activities)
    clock = 0.0
    for start, end, name in ordered:
        if name == ordered[0].name:
            calls.append(collections.defaultdict(float))
        else:
            calls[-1][name] += max(0.0, end - max(start, clock))
        clock = max(clock, end)
    return calls


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """The most memory that a call holds beyond its inputs, outputs included."""
    if device.type == "cpu":
        return None
    memory = torch.get_device_module(device)
    memory.reset_peak_memory_stats(device)
    before = memory.memory_stats(device)["requested_bytes.all.current"]
    call()
    # What was asked for, which unlike what was granted does not depend on earlier allocations.
    return memory.memory_stats(device)["requested_bytes.all.peak"] - before


def _flusher(device: torch.device) -> Call:
    # No op fills int16, so in a trace this kernel's name marks where a call begins.
    return torch.empty(_FLUSH_BYTES // 2, dtype=torch.int16, device=device).zero_


def _warm_up(call: Call, device: torch.device) -> int:
    """Compile, run for a while, and return how many runs to measure."""
    _wall_seconds(call, device)
    seconds = _wall_seconds(call, device)
    for _ in range(int(_WARM_UP_SECONDS / seconds)):
        call()
    return min(max(int(_MEASURED_SECONDS / seconds), _FEWEST_RUNS), _MOST_RUNS)


def _wall_seconds(call: Call, device: torch.device) -> float:
    started = time.perf_counter()
    call()
    devices.synchronize(device)
    return time.perf_counter() - started
