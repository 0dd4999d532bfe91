"""What the forward kernels are compiled for, and which of two routes a call takes.

The route follows the dtypes, the sizes of a token and the GPU. It ignores the number of tokens, as
does the order of every sum within a route, so a token's results have the same bits in any batch.
"""

from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang._cuda import HOPPER
from cann_ops_tilelang._cuda.gpu import Gpu
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang.mhc.pre.contract import gate_rows

# In two passes, a CTA projects this many of a token's n * C values.
SPLIT = 1024

# In one pass, this many CTAs divide the channels. Hopper has no larger cluster.
CLUSTER = 16
# A CTA's registers hold the weight for this many channels, and leave its other warps just enough.
_WIDEST_SLICE = 448
# Each lane of a warp takes whole pairs of channels.
_SLICE_STEP = 64


class Form(NamedTuple):
    streams: int = 4
    gates: int = 3
    dtype: str = "bfloat16"  # of the streams
    weight_dtype: str = "float32"
    norm_dtype: str | None = "float32"  # None without a norm
    given_pre: bool = False

    @classmethod
    def of(
        cls,
        residual: Tensor,
        weight: Tensor,
        scale: Tensor,
        norm_weight: Tensor | None,
        pre: Tensor | None,
    ) -> "Form":
        norm_dtype = None if norm_weight is None else dtype_name(norm_weight)
        dtypes = dtype_name(residual), dtype_name(weight), norm_dtype
        return cls(residual.shape[-2], scale.shape[0], *dtypes, pre is not None)

    @property
    def rows(self) -> int:
        return sum(gate_rows(self.streams)[: self.gates])

    @property
    def octets(self) -> int:
        """An MMA takes the weight's rows in eights."""
        return ceil_div(self.rows, 8)

    @property
    def has_norm(self) -> bool:
        return self.norm_dtype is not None


def fits_one_pass(form: Form, channels: int, gpu: Gpu) -> bool:
    """Not if the GPU's GPCs are so small that clusters would leave half of it idle."""
    return (
        gpu.arch == HOPPER
        and (form.streams, form.dtype) == (4, "bfloat16")
        and channels % (CLUSTER * _SLICE_STEP) == 0
        and channels <= CLUSTER * _WIDEST_SLICE
        and 2 * CLUSTER * gpu.resident_clusters(CLUSTER) > gpu.sms
    )


def tile_tokens(channels: int) -> int:
    """A step has a fixed cost, so short tokens go 16 at a time."""
    return 16 if channels <= 4096 else 8


def cluster_count(tokens: int, channels: int, gpu: Gpu) -> int:
    """The fewest that take no more steps than all would, since each must load the weight."""
    tiles = ceil_div(tokens, tile_tokens(channels))
    return ceil_div(tiles, ceil_div(tiles, gpu.resident_clusters(CLUSTER)))
