"""How the indexer runs on DTensors."""

from typing import Any


def placements(*tensors: object, **_settings: object) -> list[tuple[list[Any], list[Any]]]:
    """Rows are independent, so they may be split. Each may see any key."""
    from torch.distributed.tensor import Replicate, Shard

    whole = Replicate()
    offsets = [whole for given in tensors[6:] if given is not None]
    return [
        ([rows], [rows, whole, whole, rows, rows, rows, *offsets]) for rows in (Shard(0), whole)
    ]
