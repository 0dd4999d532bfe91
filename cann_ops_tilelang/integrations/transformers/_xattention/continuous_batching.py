"""Lets `generate_batch` run a model of `enable_xattention`, with the attention that it had.

The manager takes only the attentions that it knows by name, and has no hook for another. So two of
its methods are wrapped. They change nothing for other models.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager

from cann_ops_tilelang.integrations.transformers._config import attention_of, set_attention


@functools.cache
def wrap_manager(exact_of: Callable[[str], str]) -> None:
    """`exact_of` gives the attention behind one of our names, and any other name itself."""
    manager: Any = ContinuousBatchingManager
    switch, stop = manager.switch_to_cb_friendly_attn, manager.stop

    @functools.wraps(switch)
    def switch_to_exact(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        named = [(config, attention_of(config)) for config in _configs(model)]
        if ours := [(config, name) for config, name in named if name and exact_of(name) != name]:
            warnings.warn(
                "continuous batching has a paged cache, which enable_xattention can't read: until "
                "it stops, the model keeps its exact attention",
                stacklevel=1,
            )
            self._xattention_names = ours
        for config, name in ours:
            set_attention(config, exact_of(name))
        try:
            switch(self, model, *args, **kwargs)
        except BaseException:
            _restore(self)
            raise

    @functools.wraps(stop)
    def stop_and_restore(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            stop(self, *args, **kwargs)
        finally:
            _restore(self)

    manager.switch_to_cb_friendly_attn, manager.stop = switch_to_exact, stop_and_restore


def _configs(model: nn.Module) -> list[Any]:
    held = (value for module in model.modules() for value in vars(module).values())
    return [value for value in held if isinstance(value, PreTrainedConfig)]


def _restore(manager: Any) -> None:
    for config, name in vars(manager).pop("_xattention_names", ()):
        set_attention(config, name)
