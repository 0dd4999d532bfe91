"""As much of torch_npu as the package, its tests and TileLang use. Memory is the host's."""

import sys
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import npu, tensors
from .operators import (
    npu_mhc_pre,
    npu_mhc_sinkhorn,
    npu_quant_lightning_indexer,
    npu_rms_norm,
    npu_sparse_flash_attention,
    npu_sparse_flash_attention_grad,
    npu_sparse_lightning_indexer_grad_kl_loss,
)

__all__ = [
    "npu",
    "npu_mhc_pre",
    "npu_mhc_sinkhorn",
    "npu_quant_lightning_indexer",
    "npu_rms_norm",
    "npu_sparse_flash_attention",
    "npu_sparse_flash_attention_grad",
    "npu_sparse_lightning_indexer_grad_kl_loss",
]
__version__ = torch.__version__.partition("+")[0] + "+mock"

_C = SimpleNamespace(_npu_getCurrentRawStream=lambda device: npu.current_stream(device).npu_stream)

_setup_privateuseone_for_python_backend("npu", npu)
sys.modules["torch.npu"] = npu
tensors.register()


def npu_fusion_attention(*args, **kwargs):
    raise NotImplementedError("the mock has this name only because transformers imports it")


def _autoload():
    pass
