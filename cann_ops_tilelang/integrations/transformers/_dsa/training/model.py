"""A model's forward call: it gives the layers a `Step` and a `Shard`, and adds the loss."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from cann_ops_tilelang.integrations.transformers._dsa.keywords import (
    cache_of,
    refuse_cache,
    tokens_of,
)
from cann_ops_tilelang.integrations.transformers._dsa.rows import SHARD
from cann_ops_tilelang.integrations.transformers._dsa.training.shard import Shard
from cann_ops_tilelang.integrations.transformers._dsa.training.step import STEP, Step


class Settings(NamedTuple):
    train_indexer: str | None
    context_parallel: DeviceMesh | None
    sharing_layers: frozenset[int]  # those whose indexer serves more than one
    is_decoder: bool  # the innermost model, and not a head around it


def call_model(forward: Any, model: Any, settings: Settings, keywords: dict[str, Any]) -> Any:
    is_outermost = STEP not in keywords
    if is_outermost and _trains_indexer(model, settings, keywords):
        keywords[STEP] = _step(model, settings)
    if settings.is_decoder and settings.context_parallel is not None:
        keywords |= {SHARD: _shard(settings.context_parallel, keywords), "use_cache": False}
    if (step := keywords.get(STEP)) is None:
        return forward(**keywords)

    output = forward(**keywords | {"use_cache": False, "return_dict": True})
    fields = dict(output)
    if settings.is_decoder:
        items = keywords.get("num_items_in_batch")
        fields["last_hidden_state"] = step.finish(output.last_hidden_state, items)
    if is_outermost:  # A multimodal model passes every field of its decoder's output to its own.
        fields["indexer_loss"], step.loss = step.loss, None
        if "loss" in fields:
            fields["loss"] = output.loss + fields["indexer_loss"].to(output.loss.device)
    output = _output(type(output), fields)
    as_dict = keywords.get("return_dict")
    return output if (model.config.return_dict if as_dict is None else as_dict) else output[:]


def _trains_indexer(model: nn.Module, settings: Settings, keywords: dict[str, Any]) -> bool:
    """Not in `generate`, which some trainers call without leaving training mode."""
    if settings.train_indexer is None or not model.training:
        return False
    if torch.is_grad_enabled():
        refuse_cache("while train_indexer trains", keywords)
    return cache_of(keywords) is None


@torch.compiler.disable
def _step(model: nn.Module, settings: Settings) -> Step:
    learning = [name for name, x in model.named_parameters() if x.requires_grad]
    of_indexers = sum(".indexer." in name for name in learning)
    if not of_indexers and torch.is_grad_enabled():
        warnings.warn(
            "train_indexer is set, but no weight of an indexer requires a gradient. With PEFT, "
            "name the indexers in modules_to_save",
            stacklevel=1,
        )
    is_dense = settings.train_indexer == "dense"
    return Step(is_dense, settings.sharing_layers, is_frozen=of_indexers == len(learning))


@torch.compiler.disable
def _shard(mesh: DeviceMesh, keywords: dict[str, Any]) -> Shard:
    refuse_cache("with context_parallel", keywords)
    if keywords.get("position_ids") is None:
        raise ValueError(
            "with context_parallel, position_ids must give the positions of this rank's tokens, "
            "got None"
        )
    if keywords.get("cu_seq_lens_q") is not None:
        raise ValueError(
            "with context_parallel, cu_seq_lens_q must be None, got a tensor: position_ids mark "
            "the documents"
        )
    return Shard(
        mesh,
        tokens_of(keywords),
        keywords.get("attention_mask"),
        keywords["position_ids"],
        keywords.pop("token_indices", None),
    )


@torch.compiler.disable
def _output(stock: type, fields: dict[str, Any]) -> Any:
    return (_with_indexer_loss(stock) if "indexer_loss" in fields else stock)(**fields)


@functools.cache
def _with_indexer_loss(stock: type) -> type:
    """It must be a field, since DDP and accelerate take an output apart and build it again."""
    field = "indexer_loss", Tensor | None, None
    return dataclasses.make_dataclass(stock.__name__, [field], bases=(stock,))
