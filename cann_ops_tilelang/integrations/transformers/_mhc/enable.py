"""Puts the mHC ops into DeepSeek-V4, GLM-5.3 and HY-V4.

The stock layers spell `mhc_post` out in their own `forward`, so they change class too. Our classes
keep the stock names, by which FSDP and accelerate find a layer.
"""

from typing import Any, TypeVar

from torch import nn

from cann_ops_tilelang._torch.arguments import require_range, require_types
from cann_ops_tilelang.integrations.transformers._classes import (
    change_class,
    families_of,
    is_patched,
    replacements,
)
from cann_ops_tilelang.mhc.post.contract import MAX_STREAMS
from cann_ops_tilelang.mhc.pre.contract import MAX_ITERATIONS

CALL = "enable_mhc"
_FAMILIES = "deepseek_v4", "glm5_next", "hy_v4", "hy_v4_vl"

_Model = TypeVar("_Model", bound=nn.Module)


def enable_mhc(model: _Model) -> _Model:
    """Run a model's hyper-connections on `mhc_pre`, `mhc_post_pre` and `mhc_post`, in place.

    Its parameters stay as they are, and a second call changes nothing.

    Args:
        model: A model of transformers of the type ``deepseek_v4``, ``glm5_next``, ``hy_v4`` or
            ``hy_v4_vl``, or any module that holds their decoder layers.

    Returns:
        ``model``.

    Raises:
        ValueError: The ops can't compute this model's hyper-connections. It is then left as it was.
    """
    require_types(nn.Module, model=model)
    families = families_of(model, __package__, _FAMILIES)
    classes = replacements(ours for family in families for ours in family.SUBCLASSES)
    modules = [module for module in model.modules() if isinstance(module, tuple(classes))]
    if not modules:
        raise ValueError(
            f"{CALL} needs a model of the type {' or '.join(_FAMILIES)}, got {type(model).__name__}"
        )
    for module in modules:
        _check(module, classes)
    for module in modules:
        change_class(module, classes[type(module)])
    return model


def _check(module: Any, classes: dict[type, type]) -> None:
    if type(module) not in classes or is_patched(module):
        raise ValueError(
            f"{CALL} needs transformers' own layers, got a {type(module).__name__} that was "
            "subclassed or patched: call it before anything that wraps the layers"
        )
    if hasattr(module, "hc_mult"):
        require_range(f"for {CALL}, hc_mult", module.hc_mult, 1, MAX_STREAMS)
    if hasattr(module, "hc_sinkhorn_iters"):
        rounds = module.hc_sinkhorn_iters
        require_range(f"for {CALL}, hc_sinkhorn_iters", rounds, 0, MAX_ITERATIONS)
