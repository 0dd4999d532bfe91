"""The private op's registration."""

from types import ModuleType

from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.indexer_loss.scaling import contract, reference


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.indexer_loss.scaling.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.indexer_loss.scaling.ascend import launcher

    return launcher


scale_gradients = define(
    contract.scale_gradients,
    cpu=reference,
    cuda=_cuda_launcher,
    private=True,
    ascend=_ascend_launcher,
)
