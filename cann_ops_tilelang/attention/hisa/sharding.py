"""How the indexer runs on DTensors."""

from typing import Any

from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding


def register(op: Any) -> None:
    @register_sharding(op)
    def placements(*_tensors: object, **_settings: int) -> list[tuple[list[Any], list[Any]]]:
        """Rows are independent, so they may be split. Each may see any key."""
        whole = Replicate()
        return [([rows], [rows, whole, whole, rows, rows, rows]) for rows in (Shard(0), whole)]
