"""Test Ascend kernels without an NPU."""

from cann_ops_tilelang.testing._ascend_model import ascend_model
from cann_ops_tilelang.testing._model.results import AscendModelError

__all__ = ["AscendModelError", "ascend_model"]
