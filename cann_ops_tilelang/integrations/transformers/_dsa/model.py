"""Wraps the forward call of a whole model, for training or for a family that makes its own masks.

Hooks would not do, as PEFT calls `forward` directly. So a model becomes a subclass of what it was,
under the same name, which transformers looks up and saves.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from cann_ops_tilelang.integrations.transformers._classes import change_class, is_patched
from cann_ops_tilelang.integrations.transformers._dsa.roles import CALL, Prepare
from cann_ops_tilelang.integrations.transformers._dsa.training.model import Settings, call_model

_WRAPPER = "_dsa_wrapper"


class Wrapper(NamedTuple):
    prepare: Prepare | None = None
    training: Settings | None = None
    masks_for_generate: Callable[..., Any] | None = None


def check_wrappable(model: nn.Module, wrapper: Wrapper) -> None:
    if _must_change(model, wrapper) and is_patched(model):
        raise ValueError(
            f"{CALL} needs the model's own forward here, got a {type(model).__name__} whose "
            "forward was replaced: call it before Trainer or accelerate prepares the model"
        )


def wrap(model: Any, wrapper: Wrapper) -> None:
    if _must_change(model, wrapper):
        change_class(model, _wrapped(model.__class__))
    if hasattr(model, _WRAPPER):
        setattr(model, _WRAPPER, wrapper)
    if wrapper.masks_for_generate is not None:
        vars(model)["create_masks_for_generate"] = wrapper.masks_for_generate


def _must_change(model: nn.Module, wrapper: Wrapper) -> bool:
    return (wrapper.prepare, wrapper.training) != (None, None) and not hasattr(model, _WRAPPER)


@functools.cache
def _wrapped(stock: Any) -> Any:
    """The subclass. Until an instance has a `Wrapper`, it acts as the stock class does."""
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        prepare, training, _ = getattr(self, _WRAPPER)

        def inner(**named: Any) -> Any:
            return stock.forward(self, **(named if prepare is None else prepare(self, named)))

        named = dict(zip(names[: len(args)], args, strict=True), **keywords)
        return inner(**named) if training is None else call_model(inner, self, training, named)

    def reduce(self: Any, protocol: int) -> Any:
        """By its name, pickle would find the stock class."""
        reduced = stock.__reduce_ex__(self, protocol)
        return (_new, (stock,), *reduced[2:]) if type(self) is _wrapped(stock) else reduced

    members = {"forward": forward, "__reduce_ex__": reduce, _WRAPPER: Wrapper()}
    return type(stock.__name__, (stock,), members | _names_of(stock))


def _new(stock: Any) -> nn.Module:
    return object.__new__(_wrapped(stock))


def _names_of(stock: type) -> dict[str, Any]:
    return {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
