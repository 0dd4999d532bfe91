"""Puts our indexer and `sparse_mla` into DeepSeek-V3.2 and GLM-MoE-DSA.

transformers' attention interface comes too late for this: by then a layer has scored every key,
expanded the latent ones for every head, and made a mask of its picks. So the layers change class.
"""

from itertools import pairwise
from types import NoneType
from typing import Any, Literal, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    require_integers,
    require_one_of,
    require_optional_integer,
    require_range,
    require_types,
)
from cann_ops_tilelang.attention.hisa import contract as hisa
from cann_ops_tilelang.attention.mla import contract as mla
from cann_ops_tilelang.attention.mla.cache import has_kernel_limits
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM
from cann_ops_tilelang.integrations.transformers._classes import (
    change_class,
    is_patched,
    replacements,
)
from cann_ops_tilelang.integrations.transformers._dsa.attention import (
    CALL,
    DeepseekV32SparseAttention,
    GlmMoeDsaSparseAttention,
)
from cann_ops_tilelang.integrations.transformers._dsa.indexer import (
    DeepseekV32Fp8Indexer,
    GlmMoeDsaFp8Indexer,
)
from cann_ops_tilelang.integrations.transformers._dsa.training.model import (
    SETTINGS,
    Settings,
    trainable,
)

_ATTENTIONS = DeepseekV32SparseAttention, GlmMoeDsaSparseAttention
_INDEXERS = DeepseekV32Fp8Indexer, GlmMoeDsaFp8Indexer
_CLASSES = replacements(_ATTENTIONS + _INDEXERS)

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
    """Run a model's DeepSeek sparse attention on `hisa_indexer` and `sparse_mla`, in place.

    Its parameters and its cache stay as they are. Call it again to change the settings.

    Args:
        model: A ``DeepseekV32`` or ``GlmMoeDsa`` model of transformers, or any module that holds
            their attention layers.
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
    modules = [module for module in model.modules() if isinstance(module, tuple(_CLASSES))]
    if not modules:
        raise ValueError(
            f"{CALL} needs a DeepseekV32 or GlmMoeDsa model, got {type(model).__name__}"
        )
    for module in modules:
        _check(module)
    topk = max(getattr(module, "index_topk", 1) for module in modules)
    hisa.check_settings(k_block_size, block_topk, topk, candidate_topk)
    holders = _training_settings(model, train_indexer, context_parallel)

    for module in modules:
        change_class(module, _CLASSES[type(module)])
        if isinstance(module, _INDEXERS):
            module.block_topk, module.k_block_size = block_topk, k_block_size
            module.candidate_topk = candidate_topk
    for holder, settings in holders.items():
        if not hasattr(holder, SETTINGS):
            change_class(holder, trainable(holder.__class__))
        setattr(holder, SETTINGS, settings)
    return model


def _training_settings(
    model: nn.Module, train_indexer: str | None, mesh: DeviceMesh | None
) -> dict[Any, Settings | None]:
    """For each of transformers' models around the layers, if it needs a change."""
    require_types((str, NoneType), train_indexer=train_indexer)
    if train_indexer is not None:
        require_one_of("train_indexer", train_indexer, ["sparse", "dense"])
    require_types((DeviceMesh, NoneType), context_parallel=mesh)
    if mesh is not None:
        require_one_of("the number of dimensions of context_parallel", mesh.ndim, [1])
    holders = [x for x in model.modules() if isinstance(x, PreTrainedModel) and _layers(x)]
    if train_indexer is None and mesh is None:
        return {holder: None for holder in holders if hasattr(holder, SETTINGS)}

    what = "train_indexer and context_parallel need"
    if not holders:
        raise ValueError(f"{what} a whole model of transformers, got {type(model).__name__}")
    found: dict[Any, Settings | None] = {}
    for holder in holders:
        if is_patched(holder) and not hasattr(holder, SETTINGS):
            raise ValueError(
                f"{what} the model's own forward, got a {type(holder).__name__} whose forward was "
                f"replaced: call {CALL} before Trainer or accelerate prepares the model"
            )
        sharers = [pair for pair in pairwise(_layers(holder)) if pair[1].indexer is None]
        sharing_layers = frozenset(layer.layer_idx for pair in sharers for layer in pair)
        is_decoder = sum(inner in holders for inner in holder.modules()) == 1
        found[holder] = Settings(train_indexer, mesh, sharing_layers, is_decoder)
    return found


def _layers(model: nn.Module) -> list[Any]:
    stock = tuple(ours.__bases__[-1] for ours in _ATTENTIONS)
    return [module for module in model.modules() if isinstance(module, stock)]


def _check(module: Any) -> None:
    if type(module) not in _CLASSES or is_patched(module):
        raise ValueError(
            f"{CALL} needs transformers' own attention, got a {type(module).__name__} that was "
            "subclassed or patched: call it before anything that wraps the layers"
        )
    prefix = f"for {CALL},"
    if _CLASSES[type(module)] in _INDEXERS:
        require_range(f"{prefix} index_n_heads", module.n_heads, 1, hisa.MAX_HEADS)
        require_one_of(f"{prefix} index_head_dim", module.head_dim, hisa.HEAD_DIMS)
        require_range(f"{prefix} index_topk", module.index_topk, 1, hisa.MAX_TOPK_TOKENS)
        return
    require_range(f"{prefix} num_attention_heads", module.num_heads, 1, mla.MAX_HEADS)
    weight = module.kv_a_layernorm.weight  # never quantised
    if weight.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"{CALL} needs a model in bfloat16, float16 or float32, got {weight.dtype}"
        )
    if has_kernel_limits(weight):
        prefix = f"{prefix} on an accelerator,"
        require_one_of(f"{prefix} kv_lora_rank", module.kv_lora_rank, [LATENT_DIM])
        require_one_of(f"{prefix} qk_rope_head_dim", module.qk_rope_head_dim, [ROPE_DIM])
