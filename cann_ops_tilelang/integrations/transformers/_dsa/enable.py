"""Puts our indexer and `sparse_mla` into the models whose attention has an indexer.

transformers' attention interface comes too late for this: by then a layer has scored every key,
expanded the latent ones for every head, and made a mask of its picks. So the layers change class.
Our classes keep the stock names, by which FSDP and accelerate find a layer.
"""

from collections.abc import Collection
from itertools import pairwise
from types import NoneType
from typing import Any, Literal, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from cann_ops_tilelang._torch.arguments import (
    require_integers,
    require_one_of,
    require_optional_integer,
    require_types,
)
from cann_ops_tilelang.attention.hisa import contract as hisa
from cann_ops_tilelang.integrations.transformers._classes import (
    change_class,
    families_of,
    is_patched,
    replacements,
    types_in,
)
from cann_ops_tilelang.integrations.transformers._dsa import families
from cann_ops_tilelang.integrations.transformers._dsa.model import Wrapper, check_wrappable, wrap
from cann_ops_tilelang.integrations.transformers._dsa.roles import CALL, Indexer, Layer, Options
from cann_ops_tilelang.integrations.transformers._dsa.training.model import Settings

_Model = TypeVar("_Model", bound=nn.Module)


def enable_dsa(
    model: _Model,
    *,
    block_topk: int | None = None,
    k_block_size: int = 128,
    candidate_topk: int | None = None,
    train_indexer: Literal["sparse", "dense"] | None = None,
    context_parallel: DeviceMesh | None = None,
) -> _Model:
    """Run a model's sparse attention on `hisa_indexer` and `sparse_mla`, in place.

    Its parameters and its cache stay as they are. Call it again to change the settings.

    Args:
        model: A model of transformers of the type ``deepseek_v32``, ``deepseek_v4``,
            ``glm_moe_dsa``, ``glm5_next``, ``hy_v4``, ``hy_v4_vl``, ``mistral_large4``,
            ``dots3_note`` or ``axk2``, or any module that holds their attention layers.
        block_topk: None scores every key, as the model was trained to. A number scores only the
            tokens of that many blocks, which is faster at length and approximate.
        k_block_size: Keys in such a block: 32, 64, 128 or 256.
        candidate_topk: A number, from the model's ``index_topk`` to 16384, scores only that many
            keys, those of the best estimates. That is faster in a long prefill and nearly exact.
            It needs ``block_topk=None``.
        train_indexer: In training mode, the output gains ``indexer_loss``, which is also added to
            its ``loss``. That is the KL divergence from the attention to each indexer, over the
            picks if ``"sparse"``. With ``"dense"`` it is over all visible keys, and the layers
            attend to all of them.
        context_parallel: A one-dimensional mesh whose ranks each hold equally many tokens of every
            row, with their ``position_ids``. They are consecutive slices in rank order, unless the
            forward call has ``token_indices``, each token's place in its whole row.

    Returns:
        ``model``.

    Raises:
        ValueError: The kernels can't compute this model's attention. It is then left as it was.
    """
    require_types(nn.Module, model=model)
    (k_block_size,) = require_integers(k_block_size=k_block_size)
    block_topk = require_optional_integer("block_topk", block_topk)
    candidate_topk = require_optional_integer("candidate_topk", candidate_topk)
    _check_training(train_indexer, context_parallel)
    options = Options(block_topk, k_block_size, candidate_topk, train_indexer, context_parallel)
    subclasses = _subclasses(model)
    for module, ours in subclasses.items():
        ours.check(module, options)
    hisa.check_settings(k_block_size, block_topk, 1, candidate_topk)
    if train_indexer is not None and not any(issubclass(x, Indexer) for x in subclasses.values()):
        raise ValueError("train_indexer needs a model with an indexer, got one without")
    layers = {module: ours for module, ours in subclasses.items() if issubclass(ours, Layer)}
    wrappers = _wrappers(model, layers, options)

    for module, ours in subclasses.items():
        change_class(module, ours)
        if isinstance(module, Indexer):
            module.block_topk, module.k_block_size = block_topk, k_block_size
            module.candidate_topk = candidate_topk
    for holder, wrapper in wrappers.items():
        wrap(holder, wrapper)
    return model


def _check_training(train_indexer: str | None, mesh: DeviceMesh | None) -> None:
    require_types((str, NoneType), train_indexer=train_indexer)
    if train_indexer is not None:
        require_one_of("train_indexer", train_indexer, ["sparse", "dense"])
    require_types((DeviceMesh, NoneType), context_parallel=mesh)
    if mesh is not None:
        require_one_of("the number of dimensions of context_parallel", mesh.ndim, [1])


def _subclasses(model: nn.Module) -> dict[nn.Module, Any]:
    """What each module that changes becomes."""
    files = families_of(model, families.__name__, families.SERVED)
    classes: dict[type, Any] = replacements(ours for file in files for ours in file.SUBCLASSES)
    found = {}
    for module in model.modules():
        ours = next((classes[base] for base in type(module).__mro__ if base in classes), None)
        if ours is None or not ours.replaces(module):
            continue
        if type(module) not in classes or is_patched(module):
            raise ValueError(
                f"{CALL} needs transformers' own attention, got a {type(module).__name__} that was "
                "subclassed or patched: call it before anything that wraps the layers"
            )
        found[module] = ours
    if found:
        return found
    if refused := types_in(model, families.GROUPED_QUERY):
        raise ValueError(
            f"{CALL} can't serve the type {refused[0]}, which needs grouped-query attention over "
            "picked tokens: sparse_mla takes only keys that all heads share"
        )
    raise ValueError(
        f"{CALL} needs a model with an indexer, of the type {' or '.join(families.SERVED)}, got "
        f"{type(model).__name__}"
    )


def _wrappers(
    model: nn.Module, layers: dict[nn.Module, Any], options: Options
) -> dict[nn.Module, Wrapper]:
    """For each of transformers' models around the layers."""
    holders = [x for x in model.modules() if isinstance(x, PreTrainedModel) and _among(x, layers)]
    training = options.train_indexer, options.context_parallel
    trains = any(setting is not None for setting in training)
    if trains and not holders:
        raise ValueError(
            "train_indexer and context_parallel need a whole model of transformers, got "
            f"{type(model).__name__}"
        )
    found: dict[nn.Module, Wrapper] = {}
    for holder in holders:
        own = _among(holder, layers)
        sharers = [pair for pair in pairwise(own) if layers[pair[1]].borrows_picks(pair[1])]
        sharing_layers = frozenset(layer.layer_idx for pair in sharers for layer in pair)
        is_decoder = len(_among(holder, holders)) == 1
        found[holder] = Wrapper(
            prepare=layers[own[0]].prepare if is_decoder else None,
            training=Settings(*training, sharing_layers, is_decoder) if trains else None,
            masks_for_generate=layers[own[0]].masks_for_generate,
        )
        check_wrappable(holder, found[holder])
    return found


def _among(model: nn.Module, modules: Collection[nn.Module]) -> list[Any]:
    return [module for module in model.modules() if module in modules]
