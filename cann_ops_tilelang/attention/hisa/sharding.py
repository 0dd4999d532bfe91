"""How the indexer runs on DTensors."""

import functools
from typing import Any

from cann_ops_tilelang._imports import when_imported


def register(op: Any) -> None:
    # Importing DTensor takes seconds, and only a program that has done so can hold one.
    when_imported("torch.distributed.tensor", functools.partial(_register, op))


def _register(op: Any) -> None:
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    @register_sharding(op)
    def placements(*tensors: object, **_settings: object) -> list[tuple[list[Any], list[Any]]]:
        """Rows are independent, so they may be split. Each may see any key."""
        whole = Replicate()
        offsets = [whole for given in tensors[6:] if given is not None]
        return [
            ([rows], [rows, whole, whole, rows, rows, rows, *offsets]) for rows in (Shard(0), whole)
        ]
