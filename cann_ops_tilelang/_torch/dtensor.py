"""Tells DTensor how an op may be sharded, without importing it, which takes seconds."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from cann_ops_tilelang._torch.library import OPS


def define_sharding(op: Any, placements: Callable[..., Any]) -> None:
    """`placements` is a function for DTensor's `register_sharding`.

    DTensor runs an op's fake before it looks for the op's rule. So the fake registers the rule, in
    a program that has imported DTensor.
    """

    @functools.cache
    def register() -> None:
        from torch.distributed.tensor.experimental import register_sharding

        register_sharding(op)(placements)

    def register_if_imported() -> None:
        if "torch.distributed.tensor" in sys.modules:
            register()

    OPS[op].before_tracing.append(register_if_imported)
