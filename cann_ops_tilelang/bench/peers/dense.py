"""PyTorch's dense attention as a rival. The back end that it picks is not always its fastest."""

from collections.abc import Callable

from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from cann_ops_tilelang.bench.workload import Call

_BACKENDS: dict[str, tuple[SDPBackend, Callable[[cuda.SDPAParams], bool]]] = {
    "cuDNN": (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
    "FlashAttention": (SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention),
}


def on_each_backend(call: Call, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, Call]:
    """`call`, held to each fast back end that takes such tensors, by the back end's name."""
    if not q.is_cuda:
        return {}
    parameters = cuda.SDPAParams(q, k, v, None, 0.0, causal, q.shape[1] != k.shape[1])
    return {
        name: sdpa_kernel(backend)(call)
        for name, (backend, usable) in _BACKENDS.items()
        if usable(parameters)
    }
