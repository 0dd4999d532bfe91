"""The Ascend kernels that keep a cache, and those of the indexer that know about pages."""

from cann_ops_tilelang._programs import Programs


def every(cube_cores: int, heads: int = 64, dim: int = 128, **_: int) -> Programs:
    return {}
