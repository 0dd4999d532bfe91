"""DeepGEMM, where it is installed."""

import importlib.util
from types import ModuleType

from torch import Tensor


def deep_gemm_for(q: Tensor) -> ModuleType | None:
    """DeepGEMM scores every visible key and selects nothing. It needs 32 or 64 heads."""
    if not (q.is_cuda and q.shape[1] in (32, 64) and importlib.util.find_spec("deep_gemm")):
        return None
    importlib.import_module("tvm_ffi")  # deep_gemm links against it
    return importlib.import_module("deep_gemm")
