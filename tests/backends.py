"""The back ends that the contract tests run on."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from cann_ops_tilelang._ascend.chip import MODEL
from cann_ops_tilelang.testing import ascend_model
from tests.levels import up_to_level


@dataclass(frozen=True)
class Backend:
    device: str
    # Tests of many rows cut M down to this.
    max_rows: int
    # Whether the back end is quick enough for tests whose point is their size.
    large: bool
    # Entered around each test.
    context: Callable = contextlib.nullcontext
    # Whether the CPU model does its kernels' work.
    modelled: bool = False

    def rows(self, wanted):
        return min(wanted, self.max_rows)


# Two AI cores, so that a dozen rows take every buffer and mutex round more than once.
MODEL_CORES, MODEL_ROWS = 2, 22
MODEL_SEEDS = up_to_level([0], [], [1, 2])


def has_npu():
    return hasattr(torch, "npu") and torch.npu.is_available()


def on_mock_npu():
    """See tests/ascend/mock, where the CPU model does an NPU's work."""
    return has_npu() and hasattr(torch.npu, "is_mock")


def on_ascend(tensor):
    """Whether an op would give it to Ascend kernels."""
    return tensor.device.type == "npu" or (tensor.is_cpu and MODEL.get() is not None)


needs_npu = pytest.mark.npu


def compiler_for(device):
    """For `torch.compile`. On an NPU, Inductor would need triton-ascend."""
    return "aot_eager" if device == "npu" else "inductor"


def quick_compiler(device):
    """Inductor takes minutes on two cores, and the ops are opaque to it."""
    on_cpu = up_to_level(["aot_eager"], [], ["inductor"])[-1]
    return on_cpu if device == "cpu" else compiler_for(device)


def fp64(tensor):
    """On the CPU for an NPU's tensor, as torch_npu would substitute FP32."""
    return (tensor.cpu() if tensor.device.type == "npu" else tensor).double()


@contextlib.contextmanager
def deterministic():
    """This also fills new tensors with NaN, so a result that depends on one shows it."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def of_dtype(dtype):
    """Makes a tensor's like in a wrong dtype. An NPU can't convert between every two."""
    return lambda tensor: tensor.new_empty(tensor.shape, dtype=dtype)


def devices():
    found = [pytest.param(Backend("cpu", max_rows=48, large=False), id="cpu")]
    if torch.cuda.is_available():
        found.append(pytest.param(Backend("cuda", max_rows=2**31, large=True), id="cuda"))
    return found


def backends():
    found = devices()
    npu = Backend("npu", max_rows=2**31, large=True)
    if on_mock_npu():
        npu = Backend("npu", max_rows=MODEL_ROWS, large=False, modelled=True)
    found.append(pytest.param(npu, id="npu", marks=needs_npu))
    for seed in MODEL_SEEDS:
        context = functools.partial(ascend_model, seed, cores=MODEL_CORES)
        model = Backend("cpu", max_rows=MODEL_ROWS, large=False, context=context, modelled=True)
        found.append(pytest.param(model, id=f"ascend-model-{seed}", marks=pytest.mark.ascend))
    return found
