"""Runs cases, and builds the report that is saved as JSON."""

import dataclasses
import datetime
import importlib.metadata
import math
import platform
from collections.abc import Mapping
from typing import Any

import torch

from cann_ops_tilelang import __version__
from cann_ops_tilelang._errors import is_out_of_memory
from cann_ops_tilelang._torch import devices
from cann_ops_tilelang.bench import timing
from cann_ops_tilelang.bench.cases import Case
from cann_ops_tilelang.bench.workload import Call, Replay

# A field may be added without a new version. None is ever removed, renamed or given new units.
FORMAT_VERSION = 1

Record = dict[str, Any]


def new_report(device: torch.device, tier: str, tune: bool) -> Record:
    return {
        "format_version": FORMAT_VERSION,
        "environment": {
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "device": devices.name(device),
            "timer": timing.timer_name(device),
            "cann_ops_tilelang": __version__,
            "tilelang": importlib.metadata.version("tilelang"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "tier": tier,
        "tune": tune,
        "complete": False,
        "cases": [],
    }


def run_case(
    case: Case, device: torch.device, *, tune: bool = False, others: bool = True
) -> Record:
    """Time the op, and beside it its best tuning and its rivals, on the same inputs."""
    workload = case.workload
    record: Record = {
        "name": case.name,
        "op": case.op,
        "shape": case.shape,
        "flops": workload.flops(),
        "bytes": workload.bytes(),
        "fixed": None,
        "tuned": None,
        "others": {},
    }
    try:
        inputs = workload.inputs(device)
    except (MemoryError, RuntimeError) as error:
        return record | {"fixed": _failure(error)}

    def measure(call: Call, configuration: Mapping[str, int] | None = None) -> Record:
        try:
            return _measure(call, device, record["flops"], record["bytes"], configuration)
        except (MemoryError, RuntimeError) as error:
            return _failure(error)

    record["fixed"] = measure(workload.call(inputs), workload.configuration(device))
    if tune and record["fixed"]["status"] == "ok" and (tunings := workload.tunings(inputs)):
        configuration, call = min(tunings, key=lambda each: _median(each[1], device))
        # Measured afresh: the least of many noisy times is too low.
        record["tuned"] = measure(call, configuration)
    if others:
        record["others"] = {name: measure(call) for name, call in workload.others(inputs).items()}
    return record


def _measure(
    call: Call,
    device: torch.device,
    flops: int,
    bytes_moved: int,
    configuration: Mapping[str, int] | None,
) -> Record:
    elapsed = timing.elapsed(call, device)
    latency, stages = timing.busy(call, device) if device.type == "cuda" else (elapsed, None)
    # A replay allocates nothing: its graph holds what the call took.
    allocating = call.eager if isinstance(call, Replay) else call
    return {
        "status": "ok",
        "configuration": configuration,
        "latency_us": dataclasses.asdict(latency),
        "event_us": None if device.type == "cpu" else dataclasses.asdict(elapsed),
        "tflops": round(flops / latency.median / 1e6, 4),
        "gb_per_s": round(bytes_moved / latency.median / 1e3, 4),
        "peak_bytes": timing.peak_bytes(allocating, device),
        "stages_us": stages,
    }


def _median(call: Call, device: torch.device) -> float:
    """A tuning that does not fit in memory loses to any that does."""
    try:
        return timing.elapsed(call, device).median
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            return math.inf
        raise


def _failure(error: Exception) -> Record:
    """The result of a case that this device can't run. Any other error ends the run."""
    if isinstance(error, NotImplementedError):
        return {"status": "not implemented"}
    if is_out_of_memory(error):
        return {"status": "out of memory"}
    raise error


def measurements(record: Record) -> dict[str, Record]:
    """A case's results by what to call them, the op's own first."""
    tuned = {f"{record['op']} (tuned)": record["tuned"]} if record["tuned"] else {}
    return {record["op"]: record["fixed"], **tuned, **record["others"]}
